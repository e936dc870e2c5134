"""The rules for the region of interest, which a few landmark organs bound."""

from collections.abc import Mapping, Sequence

import numpy as np

from graftseg.config.plan import Plan
from graftseg.config.planning import PlanningSettings
from graftseg.config.prediction import RegionOfInterest
from graftseg.labels.hierarchy import depths
from graftseg.networks.contract import STRIDE
from graftseg.planning.shapes import Measured, annotated_shapes, in_plane, is_mostly_connected, is_organ


def plan_roi(
    measured: Sequence[Measured],
    names: Sequence[str],
    parents: Mapping[str, str],
    plan: Plan,
    axis: int,
    has_lesions: bool,
    settings: PlanningSettings,
) -> RegionOfInterest | None:
    """Plan the coarse pass over slices across `axis`. Return None if whole scans are to be segmented."""
    rules, pixel_mm = settings.roi, plan.preprocessing.pixel_mm
    cases = [case for case in measured if all(case.annotated)]
    if not (pixel_mm and cases and (landmarks := _landmarks(cases, rules.slack_px * pixel_mm, settings))):
        return None
    spacings = np.array([case.geometry.spacing_mm for case in cases])
    span_mm = np.median([case.span for case in cases] * spacings, 0)
    scan_mm = np.median([case.extent_mm for case in cases], 0)
    step_mm = max(float(np.median(spacings[:, axis])), plan.inference.step_mm)
    outermost = (annotated_shapes(cases, index) for index, depth in enumerate(depths(names, parents)) if not depth)
    is_short = bool(span_mm[axis] < rules.short_share * scan_mm[axis])
    follows = is_short and all(is_mostly_connected(shapes, settings) for shapes in outermost)

    # Finding where the organs end takes two slices through the shortest one in any case. One window for the whole
    # scan needs only their width, and missing an organ then costs time but no voxel.
    lengths = [[shape.extent[axis] for index in landmarks if (shape := case.shapes[index])] for case in cases]
    lengths_mm = np.multiply(lengths, spacings[:, [axis]])
    shortest_mm = lengths_mm.min() if follows or has_lesions else np.median(lengths_mm, 0).min()
    gap_mm = min(float(shortest_mm) / 2, rules.most_gap_slices * step_mm)

    # A compact region improves Dice even if it saves no time, and so does finding a lesion's organ first.
    window_mm = np.maximum(in_plane(span_mm, axis) + 2 * STRIDE * pixel_mm, plan.crop_px * pixel_mm)
    area = window_mm.prod() / in_plane(scan_mm, axis).prod()
    length = min((span_mm[axis] + 3 * gap_mm) / scan_mm[axis], 1) if follows else 1
    if area >= rules.compact_share and not has_lesions and step_mm / gap_mm + min(area, 1) * length > rules.time_share:
        return None
    return RegionOfInterest(
        gap_mm=round(gap_mm, 1),
        window_px=plan.crop_px + STRIDE * (follows or has_lesions),
        frame=tuple(names[index] for index in landmarks),
        follows=follows,
        zoom=1.0 if has_lesions else rules.coarse_zoom,  # the coarse pass also measures the median of a lesion's organ
    )


def _landmarks(cases: Sequence[Measured], slack_mm: float, settings: PlanningSettings) -> list[int]:
    """Find a few large organs that every case has, and whose largest components span all of its labels.

    Scattered lesions are never landmarks, so they are located only by an organ around them.
    """

    def spans_all(organs: Sequence[int]) -> bool:
        for case in cases:
            corners = np.array([shape.main_corners for index in organs if (shape := case.shapes[index])])
            beyond = np.maximum(corners[:, 0].min(0) - case.corners[0], case.corners[1] - corners[:, 1].max(0))
            if (beyond * case.geometry.spacing_mm > slack_mm).any():
                return False
        return True

    by_structure = list(zip(*(case.shapes for case in cases), strict=True))
    organs = [index for index, shapes in enumerate(by_structure) if all(shapes) and is_organ(shapes, settings)]
    if not organs or not spans_all(organs):
        return []
    # A lone structure whose position varies is a lesion of regular size, and the next scan may have two of them.
    scatter = np.std([shape.centre[1:] for shape in by_structure[organs[0]]], 0).max()
    if len(by_structure) == 1 and scatter > settings.roi.position_scatter:
        return []
    for index in sorted(organs, key=lambda index: sum(shape.voxels for shape in by_structure[index])):
        if (rest := [other for other in organs if other != index]) and spans_all(rest):
            organs = rest
    return organs
