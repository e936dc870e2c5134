"""The rules for `adapt`, whose one plan has to suit two kinds of scan. docs/adapting.md explains each."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from graftseg.config.adaptation import SelfTrainingPlan
from graftseg.config.plan import Plan
from graftseg.config.preprocessing import Preprocessing, Window
from graftseg.planning.context import PlanningContext
from graftseg.planning.fingerprint import Fingerprint, are_single_slices, channel_count, slice_gap_mm
from graftseg.planning.preprocessing import rounded
from graftseg.planning.rules import crop_side, inherited_plan
from graftseg.planning.shapes import in_plane
from graftseg.runtime.errors import GraftsegError
from graftseg.store.records import Structure
from graftseg.transforms.preprocessing import SOFT_TISSUE


def check_kind(source_is_2d: bool, target: Sequence[Fingerprint], source_name: str) -> None:
    """Refuse to adapt from 2D images to volumes, or from volumes to 2D images."""
    kinds = ("volume", "2D image")
    if odd := next((case for case in target if case.is_2d != source_is_2d), None):
        raise GraftsegError(
            f"{odd.case.images[0]}: this is a {kinds[odd.is_2d]}, and {source_name} has {kinds[source_is_2d]}s. "
            "Source and target must be of one kind."
        )


def plan_from_expert(earlier: Plan, context: PlanningContext) -> Plan:
    """Without any labels, keep the plan of the expert that training starts from, and give it this run's budget."""
    augmentation, budget = earlier.augmentation.replace(synthetic_lesions=()), context.budget
    plan = earlier.replace(batch=context.batch, augmentation=augmentation, minutes=budget.minutes, steps=budget.steps)
    return inherited_plan(plan, context)


def shared_plan(
    plan: Plan,
    source: Sequence[Fingerprint],
    target: Sequence[Fingerprint],
    earlier: Plan | None,
    context: PlanningContext,
) -> Plan:
    """Change the source's own `plan` to pixels, slices and crops that both the source and the target can supply.

    If training starts from stored weights, their plan `earlier` fixes all of these.
    """
    if earlier:
        earlier, kept = inherited_plan(earlier, context), ("preprocessing", "inference", "decoder_layers", "crop_px")
        return plan.replace(**{key: getattr(earlier, key) for key in kept})
    if plan.preprocessing.pixel_mm is None:
        return plan
    rules, slices = context.settings.adaptation, context.settings.slices
    pixel = context.overrides.get("preprocessing.pixel_mm", plan.preprocessing.pixel_mm * rules.coarsening)
    axis = context.overrides.get("preprocessing.slice_axis", _shared_axis(source, target, rules.thick_ratio))
    gap = max(slice_gap_mm(source, axis), slice_gap_mm(target, axis))
    step = rounded(max(gap, slices.dense_px * pixel))
    is_flat = are_single_slices(source, axis) or are_single_slices(target, axis)
    context_mm = (0.0,) if is_flat or gap > rules.context_px * pixel else (-step, 0.0, step)
    plan = plan.replace(
        preprocessing=plan.preprocessing.replace(slice_axis=axis, pixel_mm=rounded(pixel), context_mm=context_mm),
        inference=plan.inference.replace(step_mm=rounded(slices.least_step_px * pixel)),
        crop_px=crop_side(plan.crop_px / rules.coarsening),
    )
    return context.overridden(plan)


def _shared_axis(source: Sequence[Fingerprint], target: Sequence[Fingerprint], thick_ratio: float) -> int | None:
    """Return the target's axis if its slices are thick, and else the source's. If either's varies, return None."""
    if any(len({case.axis for case in cases}) > 1 for cases in (source, target)):
        return None
    axis = target[0].axis
    ratios = [case.geometry.spacing_mm[axis] / in_plane(case.geometry.spacing_mm, axis).max() for case in target]
    return axis if np.median(ratios) >= thick_ratio or are_single_slices(target[:1], axis) else source[0].axis


def source_windows(
    own: Sequence[Window | None], target: Sequence[Fingerprint], context: PlanningContext
) -> tuple[Window | None, ...]:
    """Return the source's intensity windows. A user's `windows` are for the target.

    If the target is CT, a CT source keeps its `own` window, or shares the one that the user gave. Otherwise it gets
    a soft-tissue window, since other modalities show soft tissue on black.
    """
    is_ct = fmean(any(case.hounsfield) for case in target) >= 0.5
    given = next(filter(None, context.overrides.get("preprocessing.windows", ())), None)
    return tuple(window and ((given or window) if is_ct else SOFT_TISSUE) for window in own)


def plan_for_target(
    plan: Plan,
    target: Sequence[Fingerprint],
    heads: Sequence[Structure],
    fixed: Preprocessing | None,
    context: PlanningContext,
) -> Plan:
    """Keep the geometry of the source's `plan`, and take the channels of the target.

    `fixed` is the preprocessing of any expert that reads these scans already, and whose weights are kept.
    """
    preprocessing, inference, settings = plan.preprocessing, plan.inference, context.settings
    channels = channel_count(target)
    is_ct = np.mean([case.hounsfield for case in target if len(case.hounsfield) == channels], 0) >= 0.5
    # Structures from a CT source have a window already. Those from any other modality are soft tissue.
    ct_window: Window = next(filter(None, preprocessing.windows), SOFT_TISSUE)
    windows = fixed.windows if fixed else tuple(ct_window if each else None for each in is_ct)
    windows = context.overrides.get("preprocessing.windows", windows)

    gap = slice_gap_mm(target, preprocessing.slice_axis)
    is_dense = gap <= settings.slices.dense_px * (preprocessing.pixel_mm or 0)
    smooths = is_dense and all(head.prior and head.prior.is_single for head in heads)
    # The shortcuts that speed up prediction are safe only for a network that was trained on labels of these scans.
    inference = inference.replace(
        smoothing_mm=round(settings.slices.smoothing_slices * max(gap, inference.step_mm), 2) if smooths else 0.0,
        normalising_organ=None,
        sharing_mm=0.0,
        roi=inference.roi and inference.roi.replace(zoom=1.0),
    )
    # CT values are calibrated, so a network gains by relying on them early. In other scans it would drift.
    for_ct = SelfTrainingPlan(fading=settings.adaptation.ct_fading, keeps_dim_rim=False)
    return plan.replace(
        preprocessing=preprocessing.replace(windows=windows),
        inference=inference,
        postprocessing=plan.postprocessing.replace(threshold=0.5),
        self_training=for_ct if any(windows) else SelfTrainingPlan(),
    )
