"""One plan for two kinds of scan. docs/adapting.md explains each rule."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from graftseg.config.plan import Plan, View, Window
from graftseg.networks.segmenter import STRIDE
from graftseg.planning.fingerprint import Fingerprint
from graftseg.planning.preprocessing import STEP_PX, rounded
from graftseg.planning.rules import SMOOTHING_STEPS
from graftseg.planning.shapes import in_plane
from graftseg.runtime.errors import GraftsegError
from graftseg.store.records import Structure
from graftseg.training.adaptation.target import Glimpse
from graftseg.transforms.preprocessing import SOFT_TISSUE

_COARSER = 1.25  # what misleads across modalities is detail, and what carries over is the surroundings
_THICK = 2.0
_NEAR_PX, _DENSE_PX = 5.0, 2.5


def check_kind(takes_pictures: bool, glimpses: Sequence[Glimpse], source: str) -> None:
    kinds = ("volume", "picture")
    if odd := next((each for each in glimpses if each.is_picture != takes_pictures), None):
        raise GraftsegError(
            f"{odd.case.images[0]}: this is a {kinds[odd.is_picture]}, and {source} has {kinds[takes_pictures]}s. "
            "Source and target must be of one kind."
        )


def shared_plan(plan: Plan, prints: Sequence[Fingerprint], glimpses: Sequence[Glimpse]) -> Plan:
    """From the plan that the source alone would get: its pixels, slices and crops, as both can supply them."""
    view = plan.view
    crop_px = max(round(plan.crop_px / _COARSER / STRIDE), 2) * STRIDE
    if view.pixel_mm is None:
        return plan
    pixel, axis = view.pixel_mm * _COARSER, _axis(prints, glimpses)
    groups = [[(each.geometry, each.axis if axis is None else axis) for each in side] for side in (prints, glimpses)]
    gap = max(float(np.median([geometry.spacing_mm[own] for geometry, own in group])) for group in groups)
    is_flat = any(all(geometry.shape[own] == 1 for geometry, own in group) for group in groups)
    step = rounded(max(gap, _DENSE_PX * pixel))
    changes = {
        "slice_axis": axis,
        "pixel_mm": rounded(pixel),
        "context_mm": (0.0,) if is_flat or gap > _NEAR_PX * pixel else (-step, 0.0, step),
        "step_mm": rounded(STEP_PX * pixel),
    }
    return plan.model_copy(update={"view": view.model_copy(update=changes), "crop_px": crop_px})


def _axis(prints: Sequence[Fingerprint], glimpses: Sequence[Glimpse]) -> int | None:
    """The target's where its slices are thick, and else the source's. None, as acquired, where either's turn about."""
    source, target = (Counter(each.axis for each in side) for side in (prints, glimpses))
    if len(source) > 1 or len(target) > 1:
        return None
    ratios = [g.geometry.spacing_mm[g.axis] / in_plane(g.geometry.spacing_mm, g.axis).max() for g in glimpses]
    is_thick = np.median(ratios) >= _THICK or glimpses[0].geometry.shape[glimpses[0].axis] == 1
    return next(iter(target if is_thick else source))


def source_windows(own: View, glimpses: Sequence[Glimpse]) -> tuple[Window | None, ...]:
    """CT keeps its structures' window only if the target is CT too. Other modalities show soft tissue on black."""
    is_ct = np.mean([any(each.hounsfield) for each in glimpses]) >= 0.5
    return tuple(window if is_ct or window is None else SOFT_TISSUE for window in own.windows)


def target_view(view: View, glimpses: Sequence[Glimpse], heads: Sequence[Structure], fixed: View | None) -> View:
    """The same geometry, with the target's channels, and with smoothing if its slices are dense and `heads` whole.

    `fixed` is the view of an expert that reads these scans already, and whose weights are kept.
    """
    channels = Counter(len(each.hounsfield) for each in glimpses)
    count = max(channels) if view.is_for_pictures else channels.most_common(1)[0][0]
    is_ct = np.mean([each.hounsfield for each in glimpses if len(each.hounsfield) == count], 0) >= 0.5
    # Another modality's structures are soft tissue. CT's own have a window already.
    known: Window = next(filter(None, view.windows), SOFT_TISSUE)
    gap = float(
        np.median([g.geometry.spacing_mm[g.axis if view.slice_axis is None else view.slice_axis] for g in glimpses])
    )
    is_smooth = gap <= _DENSE_PX * (view.pixel_mm or 0) and heads and all(h.prior and h.prior.is_single for h in heads)
    changes = {
        "windows": fixed.windows if fixed else tuple(known if each else None for each in is_ct),
        "smoothing_mm": round(SMOOTHING_STEPS * max(gap, view.step_mm), 2) if is_smooth else 0.0,
        "threshold": 0.5,
        "levelled_by": None,
        # Shortcuts are for a network that is sure of its scans.
        "sharing_mm": 0.0,
        "locating": view.locating and view.locating.model_copy(update={"zoom": 1.0}),
    }
    return view.model_copy(update=changes)
