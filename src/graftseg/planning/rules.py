"""The rules that turn fingerprints and a budget into a plan. docs/plan.md explains each.

`make_plan` needs only the fingerprints. `with_anatomy` adds what is known once all the labels have been read.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from graftseg.config.overrides import Overrides
from graftseg.config.plan import Plan
from graftseg.config.planning import PlanningSettings
from graftseg.config.prediction import Postprocessing
from graftseg.config.preprocessing import Preprocessing
from graftseg.config.recipe import Recipe
from graftseg.networks.contract import STRIDE, round_to_stride
from graftseg.networks.decoders import input_shape
from graftseg.planning.augmentation import has_no_upright, may_mirror, plan_augmentation
from graftseg.planning.context import PlanningContext
from graftseg.planning.fingerprint import Fingerprint, main_axis
from graftseg.planning.preprocessing import plan_preprocessing, rounded
from graftseg.planning.roi import plan_roi
from graftseg.planning.shapes import Measured, annotated_shapes, in_plane, is_mostly_connected
from graftseg.runtime.errors import GraftsegError
from graftseg.transforms.lesion_synthesis import Lesion

_FLIPS = (), (-1,), (-2,), (-1, -2)
_BYTES_PER_PX, _BYTES_PER_LABEL_PX = 8000, 100  # a generous estimate of GPU memory, for a backbone of ViT-B's size


def make_plan(
    fingerprints: Sequence[Fingerprint],
    names: Sequence[str],
    channel_names: Sequence[str],
    case_count: int,
    context: PlanningContext,
    earlier: Plan | None = None,
    fills_gpu: bool = False,
) -> Plan:
    """Plan the preprocessing, the crops and their augmentation for `case_count` cases of the structures `names`.

    `earlier` is the plan of any weights that training starts from, which fix the preprocessing and the decoder.
    `fills_gpu` says that crops are resampled on the device, so that more and larger ones take no longer on a GPU.
    """
    recipe, settings, overrides = context.recipe, context.settings, context.overrides
    is_slab = input_shape(recipe).is_slab
    if is_slab and fingerprints[0].is_2d:
        raise GraftsegError(f"The recipe '{recipe.name}' is for volumes, and these are 2D images. Leave --recipe out.")
    # A slab costs as much as dozens of crops, so its size never grows with the budget.
    effort = min(context.effort, 1) if is_slab else context.effort
    if earlier:
        earlier = inherited_plan(earlier, context)
        preprocessing, inference = earlier.preprocessing, earlier.inference
        axis = main_axis(fingerprints, preprocessing.slice_axis)
    else:
        axis = main_axis(fingerprints, overrides.get("preprocessing.slice_axis", None))
        preprocessing, inference = plan_preprocessing(fingerprints, channel_names, axis, effort, context)
        preprocessing = overrides.apply_to_table("preprocessing", preprocessing)

    def in_pixels(voxels: ArrayLike, case: Fingerprint) -> NDArray[np.float64]:
        pixel = preprocessing.pixel_mm or case.side(0) / (preprocessing.side_px or 1)
        return in_plane(voxels, axis) * (in_plane(case.geometry.spacing_mm, axis) / pixel)

    slice_area = np.median([in_pixels(case.geometry.shape, case) for case in fingerprints], 0).prod()
    crop_px, batch = _crops(slice_area, len(names), effort, fills_gpu and not is_slab, context)

    # An epoch is the number of crops that it takes to cover the labelled part of every case once.
    labelled = [case for case in fingerprints if any(case.shapes)]
    labelled_area = np.median([in_pixels(case.span, case) for case in labelled], 0).prod()
    epoch = case_count * np.median([case.span[axis] for case in labelled]) * max(labelled_area / crop_px**2, 1)
    mirror = overrides.get("augmentation.mirror", may_mirror(fingerprints, names, axis, settings.augmentation))
    is_rotatable = mirror and preprocessing.is_2d and has_no_upright(fingerprints, settings.augmentation)
    # Test-time mirroring depends on this expert's labels. So it is never inherited, nor used in a gate's shared pass.
    flips = 1 if recipe.gate else 4 if is_rotatable else 2 if mirror and preprocessing.is_2d else 1
    plan = Plan(
        preprocessing=preprocessing,
        inference=inference.replace(flips=_FLIPS[:flips], roi=None),
        postprocessing=earlier.postprocessing if earlier else Postprocessing(),
        crop_px=crop_px,
        batch=batch,
        focus=0.8,
        synthetic=0.22 if preprocessing.is_2d else 0.0,
        augmentation=plan_augmentation(
            context.crops / epoch, mirror, is_rotatable, preprocessing, settings.augmentation
        ),
        minutes=context.budget.minutes,
        steps=context.budget.steps,
        decoder_layers=earlier.decoder_layers if earlier else 1 + (len(names) >= settings.many_structures),
    )
    return context.overridden(plan)


def inherited_plan(plan: Plan, context: PlanningContext) -> Plan:
    """Return an earlier expert's plan with the overrides, and with what the rules derive from those."""
    settings, inference, augmentation = context.settings, plan.inference, plan.augmentation
    if (pixel_mm := context.overrides.get("preprocessing.pixel_mm", 0.0)) and not plan.preprocessing.slab:
        inference = inference.replace(step_mm=rounded(settings.slices.least_step_px * pixel_mm))
    if not context.overrides.get("augmentation.mirror", True):
        upright_deg = settings.augmentation.base_rotation_deg * augmentation.intensity
        augmentation = augmentation.replace(rotation_deg=min(augmentation.rotation_deg, upright_deg))
        inference = inference.replace(flips=_FLIPS[:1])
    return context.overridden(plan.replace(inference=inference, augmentation=augmentation))


def _crops(slice_area: float, heads: int, effort: float, fills_gpu: bool, context: PlanningContext) -> tuple[int, int]:
    """Return the side of a crop and the batch size, for slices of this area in the plan's pixels."""
    rules, gpu_bytes = context.settings.crops, context.compute.gpu_bytes if fills_gpu else 0
    side = rules.gpu_side_px if gpu_bytes else rules.cpu_side_px * max(effort, 1) ** 0.05
    if slice_area < 2 * side**2:  # a crop that nearly covers the slice may as well cover all of it
        side = math.sqrt(slice_area)
    crop_px = context.overrides.get("crop_px", crop_side(side))
    if not gpu_bytes or context.recipe.schedule.batch:
        return crop_px, context.batch
    fitting = int(gpu_bytes / 2 / crop_px**2 / (_BYTES_PER_PX + _BYTES_PER_LABEL_PX * heads))
    return crop_px, min(max(fitting, 2), rules.gpu_batch) * context.compute.processes.size


def crop_side(side_px: float) -> int:
    """Round the side of a crop to whole tokens, and to at least two."""
    return max(round_to_stride(side_px), 2 * STRIDE)


def with_anatomy(
    plan: Plan,
    fingerprints: Sequence[Fingerprint],
    measured: Sequence[Measured],
    names: Sequence[str],
    parents: Mapping[str, str],
    lesions: Sequence[Lesion],
    recipe: Recipe,
    overrides: Overrides,
) -> Plan:
    """Add the choices that depend on the shapes and the nesting of all structures, auxiliary ones included."""
    preprocessing, settings = plan.preprocessing, recipe.planning
    axis, roi = main_axis(fingerprints, preprocessing.slice_axis), None
    if not (recipe.gate or preprocessing.slab):
        roi = plan_roi(measured, names, parents, plan, axis, bool(lesions), settings)
    safe_smoothing_mm = 0.0 if lesions else _smoothing_mm(preprocessing, measured, axis, settings)
    inference = overrides.apply_to_table("inference", plan.inference.replace(roi=roi, smoothing_mm=safe_smoothing_mm))

    # Skip the backbone on alternate slices only if every structure spans several slices, as smoothing requires too.
    shares_slices = safe_smoothing_mm and inference.smoothing_mm and not recipe.gate
    sharing_mm = round(settings.slices.sharing_px * (preprocessing.pixel_mm or 0), 2) if shares_slices else 0.0
    is_annotated = all(lesion.has_annotated_organ for lesion in lesions)
    has_one_organ = len({lesion.organ for lesion in lesions}) == 1 and is_annotated
    organ = names[lesions[0].organ] if inference.roi and has_one_organ else None
    threshold = settings.lowered_threshold if inference.smoothing_mm and len(names) >= settings.many_structures else 0.5
    if recipe.gate:  # the newest expert's threshold is used for the earlier ones too
        threshold = min(threshold, plan.postprocessing.threshold)
    return plan.replace(
        inference=inference.replace(sharing_mm=sharing_mm, normalising_organ=organ),
        postprocessing=plan.postprocessing.replace(threshold=threshold),
        augmentation=plan.augmentation.replace(
            synthetic_lesions=tuple(names[lesion.structure] for lesion in lesions),
            warp_px=0.0 if lesions else plan.augmentation.warp_px,
        ),
    )


def _smoothing_mm(
    preprocessing: Preprocessing, cases: Sequence[Measured], axis: int, settings: PlanningSettings
) -> float:
    """Return 0 if any structure is scattered or short, since smoothing would erase a component of one slice."""
    step_mm = min((abs(offset) for offset in preprocessing.context_mm if offset), default=0)
    if preprocessing.slab or not step_mm:
        return 0.0
    for index in range(len(cases[0].shapes)):
        if lengths := [s.extent[axis] * case.geometry.spacing_mm[axis] for case in cases if (s := case.shapes[index])]:
            is_long = np.median(lengths) >= settings.slices.least_smoothed_slices * step_mm
            if not (is_long and is_mostly_connected(annotated_shapes(cases, index), settings)):
                return 0.0
    return round(settings.slices.smoothing_slices * step_mm, 2)
