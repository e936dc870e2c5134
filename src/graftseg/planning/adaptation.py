"""One plan for two kinds of scan. docs/adapting.md explains each rule."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from graftseg.config.adaptation import SelfTrainingPlan
from graftseg.config.overrides import Overrides
from graftseg.config.plan import Plan
from graftseg.config.preprocessing import Preprocessing, Window
from graftseg.networks.contract import STRIDE
from graftseg.planning.fingerprint import Fingerprint
from graftseg.planning.preprocessing import STEP_PX, rounded
from graftseg.planning.rules import SMOOTHING_STEPS
from graftseg.planning.shapes import in_plane
from graftseg.runtime.errors import GraftsegError
from graftseg.store.records import Structure
from graftseg.transforms.preprocessing import SOFT_TISSUE

_COARSER = 1.25  # what misleads across modalities is detail, and what carries over is the surroundings
_THICK = 2.0
_NEAR_PX, _DENSE_PX = 5.0, 2.5


def check_kind(takes_2d: bool, target: Sequence[Fingerprint], source: str) -> None:
    kinds = ("volume", "picture")
    if odd := next((each for each in target if each.is_2d != takes_2d), None):
        raise GraftsegError(
            f"{odd.case.images[0]}: this is a {kinds[odd.is_2d]}, and {source} has {kinds[takes_2d]}s. "
            "Source and target must be of one kind."
        )


def shared_plan(
    plan: Plan, source_prints: Sequence[Fingerprint], target: Sequence[Fingerprint], overrides: Overrides
) -> Plan:
    """From the plan that the source alone would get: its pixels, slices and crops, as both can supply them."""
    preprocessing = plan.preprocessing
    crop_px = max(round(plan.crop_px / _COARSER / STRIDE), 2) * STRIDE
    if preprocessing.pixel_mm is None:
        return plan
    pixel = overrides.get("preprocessing.pixel_mm", preprocessing.pixel_mm * _COARSER)
    axis = overrides.get("preprocessing.slice_axis", _axis(source_prints, target))
    groups = [
        [(each.geometry, each.axis if axis is None else axis) for each in side] for side in (source_prints, target)
    ]
    gap = max(float(np.median([geometry.spacing_mm[own] for geometry, own in group])) for group in groups)
    is_flat = any(all(geometry.shape[own] == 1 for geometry, own in group) for group in groups)
    step = rounded(max(gap, _DENSE_PX * pixel))
    context_mm = (0.0,) if is_flat or gap > _NEAR_PX * pixel else (-step, 0.0, step)
    return plan.replace(
        preprocessing=preprocessing.replace(slice_axis=axis, pixel_mm=rounded(pixel), context_mm=context_mm),
        inference=plan.inference.replace(step_mm=rounded(STEP_PX * pixel)),
        crop_px=crop_px,
    )


def _axis(source_prints: Sequence[Fingerprint], target: Sequence[Fingerprint]) -> int | None:
    """The target's where its slices are thick, and else the source's. None, as acquired, where either's turn about."""
    source_axes, target_axes = (Counter(each.axis for each in side) for side in (source_prints, target))
    if len(source_axes) > 1 or len(target_axes) > 1:
        return None
    ratios = [g.geometry.spacing_mm[g.axis] / in_plane(g.geometry.spacing_mm, g.axis).max() for g in target]
    is_thick = np.median(ratios) >= _THICK or target[0].geometry.shape[target[0].axis] == 1
    return next(iter(target_axes if is_thick else source_axes))


def source_windows(own: Preprocessing, target: Sequence[Fingerprint]) -> tuple[Window | None, ...]:
    """CT keeps its structures' window only if the target is CT too. Other modalities show soft tissue on black."""
    is_ct = np.mean([any(each.hounsfield) for each in target]) >= 0.5
    return tuple(window if is_ct or window is None else SOFT_TISSUE for window in own.windows)


def plan_for_target(
    plan: Plan, target: Sequence[Fingerprint], heads: Sequence[Structure], fixed: Preprocessing | None
) -> Plan:
    """Keep the source's geometry, and take the target's channels. Smooth only dense slices of single organs.

    `fixed` is the preprocessing of an expert that reads these scans already, and whose weights are kept.
    """
    preprocessing, inference = plan.preprocessing, plan.inference
    channels = Counter(len(each.hounsfield) for each in target)
    count = max(channels) if preprocessing.is_2d else channels.most_common(1)[0][0]
    is_ct = np.mean([each.hounsfield for each in target if len(each.hounsfield) == count], 0) >= 0.5
    # Another modality's structures are soft tissue. CT's own have a window already.
    known: Window = next(filter(None, preprocessing.windows), SOFT_TISSUE)
    gap = float(
        np.median(
            [
                g.geometry.spacing_mm[g.axis if preprocessing.slice_axis is None else preprocessing.slice_axis]
                for g in target
            ]
        )
    )
    is_smooth = (
        gap <= _DENSE_PX * (preprocessing.pixel_mm or 0) and heads and all(h.prior and h.prior.is_single for h in heads)
    )
    windows = fixed.windows if fixed else tuple(known if each else None for each in is_ct)
    # Shortcuts at prediction are for a network that is sure of its scans.
    inference = inference.replace(
        smoothing_mm=round(SMOOTHING_STEPS * max(gap, inference.step_mm), 2) if is_smooth else 0.0,
        normalising_organ=None,
        sharing_mm=0.0,
        roi=inference.roi and inference.roi.replace(zoom=1.0),
    )
    # CT's values are calibrated, so a network gains by relying on them. In other scans it would drift.
    self_training = SelfTrainingPlan(fading=(0.4, 0.8), keeps_dim_rim=False) if any(windows) else SelfTrainingPlan()
    return plan.replace(
        preprocessing=preprocessing.replace(windows=windows),
        inference=inference,
        postprocessing=plan.postprocessing.replace(threshold=0.5),
        self_training=self_training,
    )
