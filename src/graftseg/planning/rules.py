"""The rules that turn fingerprints and a budget into a plan. docs/plan.md explains each."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from graftseg.config.augmentation import Augmentation
from graftseg.config.budget import Budget
from graftseg.config.overrides import Overrides
from graftseg.config.plan import Plan
from graftseg.config.prediction import Postprocessing
from graftseg.config.preprocessing import Preprocessing
from graftseg.config.recipe import Recipe
from graftseg.networks.contract import STRIDE
from graftseg.networks.decoders import input_shape
from graftseg.planning.fingerprint import Fingerprint
from graftseg.planning.mirroring import has_no_upright, may_mirror
from graftseg.planning.preprocessing import plan_preprocessing
from graftseg.planning.roi import plan_roi
from graftseg.planning.shapes import Measured, annotated_shapes, in_plane, is_mostly_whole
from graftseg.runtime.devices import Compute
from graftseg.runtime.errors import GraftsegError
from graftseg.transforms.lesion_synthesis import Lesion

_CROP_PX = 112
_CROPS_PER_CORE_MINUTE = 900  # nominal, so that a plan does not depend on the machine's load
_USUAL_BATCH = 6
_MANY_STRUCTURES = 5
_SYNTHETIC = 0.22
_WARP_PX = 2.5
SMOOTHING_STEPS = 0.8
_SHARING_PX = 2.0
_TIMID_THRESHOLD = 0.4
_CORES_PER_GPU = 32
_CARD_CROP_PX = 160
_CARD_BATCH = 32  # one process reads no more while the card computes
_BYTES_PER_PX, _BYTES_PER_LABEL_PX = 8000, 100  # generous, for a backbone of ViT-B's size


def with_length(budget: Budget, structures: int, cases: int, compute: Compute, is_adapting: bool = False) -> Budget:
    """The budget, with a length picked if the user gave none."""
    if budget.minutes or budget.steps:
        return budget
    on_one_core = min(8 + (4.5 if is_adapting else 1.5) * structures, 60) * min(max(cases / 100, 1) ** 0.25, 3)
    return replace(budget, minutes=max(2, round(on_one_core / _cores(compute) ** 0.75)))


def batch_for(recipe: Recipe, budget: Budget, compute: Compute) -> int:
    """A team's members take equal shares of it."""
    batch = recipe.schedule.batch or min(round(_USUAL_BATCH * float(_effort(budget, compute) ** 0.28)), 64)
    return math.ceil(batch / compute.processes.size) * compute.processes.size


def make_plan(
    prints: Sequence[Fingerprint],
    names: Sequence[str],
    channel_names: Sequence[str],
    cases: int,
    budget: Budget,
    compute: Compute,
    recipe: Recipe,
    overrides: Overrides,
    earlier: Plan | None = None,
    fills_card: bool = False,
) -> Plan:
    """`earlier` is given when training goes on from stored weights, which fix the view and the decoder.

    `fills_card` where crops are made on the device, so that on a GPU more and larger ones take no longer.
    """
    if input_shape(recipe).is_slab and prints[0].is_2d:
        raise GraftsegError(f"The recipe '{recipe.name}' is for volumes, and these are pictures. Leave --recipe out.")
    crops, effort = _crops(budget, compute), _effort(budget, compute)
    axis = _axis(
        prints, overrides.get("preprocessing.slice_axis", earlier.preprocessing.slice_axis if earlier else None)
    )
    # A slab costs as much as dozens of crops, so its size never grows with the budget.
    sized_for = min(effort, 1) if input_shape(recipe).is_slab else effort
    if earlier:
        preprocessing, inference = earlier.preprocessing, earlier.inference
    else:
        preprocessing, inference = plan_preprocessing(prints, channel_names, axis, sized_for, recipe, overrides)
    preprocessing = overrides.apply_to_table("preprocessing", preprocessing)
    scales = [
        in_plane(p.geometry.spacing_mm, axis) / (preprocessing.pixel_mm or p.side(0) / (preprocessing.side_px or 1))
        for p in prints
    ]
    slice_px = np.median([in_plane(p.geometry.shape, axis) * s for p, s in zip(prints, scales, strict=True)], 0)
    spans_px = [in_plane(p.span, axis) * s for p, s in zip(prints, scales, strict=True) if any(p.shapes)]
    # A crop that nearly covers the slice may as well show all of it.
    card_bytes = compute.card_bytes if fills_card and not input_shape(recipe).is_slab else 0
    crop = _CARD_CROP_PX if card_bytes else _CROP_PX * max(sized_for, 1) ** 0.05
    crop = math.sqrt(slice_px.prod()) if slice_px.prod() < 2 * crop**2 else crop
    crop_px = overrides.get("crop_px", max(round(crop / STRIDE), 2) * STRIDE)
    batch = batch_for(recipe, budget, compute)
    if card_bytes and not recipe.schedule.batch:
        fitting = int(card_bytes / 2 / crop_px**2 / (_BYTES_PER_PX + _BYTES_PER_LABEL_PX * len(names)))
        batch = min(max(fitting, 2), _CARD_BATCH) * compute.processes.size
    # How many crops it takes to show every labelled part of every case once, and how often that will happen.
    slices = np.median([each.span[axis] for each in prints if any(each.shapes)])
    crops_per_pass = cases * slices * max(np.median(spans_px, 0).prod() / crop_px**2, 1)
    mirror = overrides.get("augmentation.mirror", may_mirror(prints, names, axis))
    any_way_up = mirror and prints[0].is_2d and has_no_upright(prints)
    # Flips follow from the labels at hand, so they are never inherited, and never suit a pass shared with others.
    count = 1 if recipe.gate else 4 if any_way_up else 2 if mirror and preprocessing.is_2d else 1
    return Plan(
        preprocessing=preprocessing,
        inference=inference.replace(flips=((), (-1,), (-2,), (-1, -2))[:count], roi=None),
        postprocessing=earlier.postprocessing if earlier else Postprocessing(),
        crop_px=crop_px,
        batch=batch,
        focus=0.8,
        synthetic=_SYNTHETIC if preprocessing.is_2d else 0.0,
        augmentation=_augmentation(crops / crops_per_pass, mirror, any_way_up, preprocessing),
        minutes=budget.minutes,
        steps=budget.steps,
        decoder_layers=earlier.decoder_layers if earlier else 1 + (len(names) >= _MANY_STRUCTURES),
    )


def with_anatomy(
    plan: Plan,
    prints: Sequence[Fingerprint],
    measured: Sequence[Measured],
    names: Sequence[str],
    parents: Mapping[str, str],
    lesions: Sequence[Lesion],
    recipe: Recipe,
    overrides: Overrides,
) -> Plan:
    """The plan, with what only all cases and the nesting show. `names` include the guides'."""
    preprocessing, axis = plan.preprocessing, _axis(prints, plan.preprocessing.slice_axis)
    roi = None
    if not (recipe.gate or preprocessing.slab):
        roi = plan_roi(measured, names, parents, plan, axis, has_lesions=bool(lesions))
    smoothing_mm = overrides.get(
        "inference.smoothing_mm", 0.0 if lesions else _smoothing_mm(preprocessing, measured, axis)
    )
    # Among many organs the small ones are under-segmented, and smoothing erodes their ends.
    threshold = _TIMID_THRESHOLD if smoothing_mm and len(names) >= _MANY_STRUCTURES else 0.5
    if recipe.gate:  # the newest expert's threshold serves the earlier ones too
        threshold = min(threshold, plan.postprocessing.threshold)
    has_roi = overrides.get("inference.roi", roi)
    has_one_organ = has_roi and len({each.organ for each in lesions}) == 1 and all(each.is_guided for each in lesions)
    return plan.replace(
        inference=plan.inference.replace(
            roi=roi,
            smoothing_mm=smoothing_mm,
            sharing_mm=0.0 if recipe.gate else _sharing_mm(preprocessing, smoothing_mm),
            normalising_organ=names[lesions[0].organ] if has_one_organ else None,
        ),
        postprocessing=plan.postprocessing.replace(threshold=threshold),
        augmentation=plan.augmentation.replace(
            synthetic_lesions=tuple(names[lesion.structure] for lesion in lesions),
            warp_px=0.0 if lesions else plan.augmentation.warp_px,
        ),
    )


def _smoothing_mm(preprocessing: Preprocessing, measured: Sequence[Measured], axis: int) -> float:
    """None if any structure is scattered or short, since blurring would erase a piece that is one slice thick."""
    if preprocessing.slab or len(preprocessing.context_mm) == 1:
        return 0.0
    step_mm = min(offset for offset in preprocessing.context_mm if offset > 0)
    for index in range(len(measured[0].shapes)):
        lengths = [s.extent[axis] * case.geometry.spacing_mm[axis] for case in measured if (s := case.shapes[index])]
        if lengths and (np.median(lengths) < 4 * step_mm or not is_mostly_whole(annotated_shapes(measured, index))):
            return 0.0
    return round(SMOOTHING_STEPS * step_mm, 2)


def _sharing_mm(preprocessing: Preprocessing, smoothing_mm: float) -> float:
    """What allows smoothing allows this: no structure is scattered or short, so none can lie between two slices."""
    return round(_SHARING_PX * (preprocessing.pixel_mm or 0), 2) if smoothing_mm else 0.0


def _augmentation(passes: float, mirror: bool, any_way_up: bool, preprocessing: Preprocessing) -> Augmentation:
    """The more often each case is seen, the more it is changed."""
    strength = round(min(max((passes / 8) ** 0.22, 0.8), 1.45), 2)
    is_solid = len(preprocessing.context_mm) > 1  # its slices are much alike, so they count for fewer
    strength = min(max(strength, 1), 1.2) if is_solid else strength
    turns_freely = any_way_up or (mirror and preprocessing.is_2d and strength > 1.3)
    return Augmentation(
        rotation_deg=180 if turns_freely else 25 * strength,
        zoom=strength / 4,
        mirror=mirror,
        intensity=strength,
        warp_px=_WARP_PX * strength * is_solid,
    )


def _axis(prints: Sequence[Fingerprint], slice_axis: int | None) -> int:
    return Counter(each.axis for each in prints).most_common(1)[0][0] if slice_axis is None else slice_axis


def _crops(budget: Budget, compute: Compute) -> float:
    return (budget.steps or 0) * _USUAL_BATCH + (budget.minutes or 0) * _cores(compute) * _CROPS_PER_CORE_MINUTE


def _effort(budget: Budget, compute: Compute) -> float:
    """1 is five minutes on two cores."""
    return max(_crops(budget, compute) / (10 * _CROPS_PER_CORE_MINUTE), 0.25)


def _cores(compute: Compute) -> int:
    return compute.processes.size * (compute.threads if compute.device.type == "cpu" else _CORES_PER_GPU)
