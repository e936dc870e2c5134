"""Whether a few organs show where all structures lie, so that prediction need not look anywhere else."""

from collections.abc import Mapping, Sequence

import numpy as np

from graftseg.config.plan import Plan
from graftseg.config.prediction import RegionOfInterest
from graftseg.labels.hierarchy import ancestors
from graftseg.networks.contract import STRIDE
from graftseg.planning.shapes import Measured, annotated_shapes, in_plane, is_mostly_whole, is_organ

_SLACK_PX = 8  # by which a structure may stand out of the frame; prediction's margin is twice that
_FIXED_PLACE = 0.15  # the standard deviation of an organ's centre, where the scan runs from -1 to 1
_MOST_STEPS = 5
_COARSE = 0.7  # the frame's organs are large, and are found as well at half of the cost
_SHORT = 0.8  # of a scan's length
_WORTHWHILE = 0.85  # of the time that whole scans take


def plan_roi(
    measured: Sequence[Measured],
    names: Sequence[str],
    parents: Mapping[str, str],
    plan: Plan,
    axis: int,
    has_lesions: bool,
) -> RegionOfInterest | None:
    preprocessing, crop_px = plan.preprocessing, plan.crop_px
    cases = [case for case in measured if all(case.annotated)]
    if preprocessing.pixel_mm is None or not cases or not (frame := _frame(cases, _SLACK_PX * preprocessing.pixel_mm)):
        return None
    spacings = np.array([case.geometry.spacing_mm for case in cases])
    span_mm = np.median([case.span for case in cases] * spacings, 0)
    scan_mm = np.median([case.geometry.shape for case in cases] * spacings, 0)
    step_mm = max(float(np.median(spacings[:, axis])), plan.inference.step_mm)
    window_mm = np.maximum(
        in_plane(span_mm, axis) + 2 * STRIDE * preprocessing.pixel_mm, crop_px * preprocessing.pixel_mm
    )
    area = window_mm.prod() / in_plane(scan_mm, axis).prod()
    loose = (i for i, name in enumerate(names) if not any(outer in names for outer in ancestors(name, parents)))
    follows = bool(span_mm[axis] < _SHORT * scan_mm[axis]) and all(
        is_mostly_whole(annotated_shapes(cases, i)) for i in loose
    )
    lengths = [[shape.extent[axis] for index in frame if (shape := case.shapes[index])] for case in cases]
    lengths_mm = np.multiply(lengths, spacings[:, [axis]])
    # To find where organs end takes two slices through the shortest ever seen. One window for the whole scan needs
    # only their width, and an organ that slips through costs time but no voxel.
    shortest_mm = lengths_mm.min() if follows or has_lesions else np.median(lengths_mm, 0).min()
    gap_mm = min(float(shortest_mm) / 2, _MOST_STEPS * step_mm)
    length = min((span_mm[axis] + 3 * gap_mm) / scan_mm[axis], 1) if follows else 1
    # A compact window pays in Dice, whatever it does for the time, and so does knowing a lesion's organ.
    if area >= 0.5 and not has_lesions and step_mm / gap_mm + min(area, 1) * length > _WORTHWHILE:
        return None
    return RegionOfInterest(
        gap_mm=round(gap_mm, 1),
        window_px=crop_px + STRIDE * (follows or has_lesions),
        frame=tuple(names[index] for index in frame),
        follows=follows,
        zoom=1.0 if has_lesions else _COARSE,  # a lesion's organ is measured in that look too
    )


def _frame(cases: Sequence[Measured], slack_mm: float) -> list[int]:
    """A few large organs that every case has, and whose main pieces span all its labels. Empty if there are none.

    So scattered lesions are only ever located by an organ around them.
    """

    def spans_all(frame: Sequence[int]) -> bool:
        for case in cases:
            mains = np.array([shape.main_corners for index in frame if (shape := case.shapes[index])])
            beyond = np.maximum(mains[:, 0].min(0) - case.corners[0], case.corners[1] - mains[:, 1].max(0))
            if (beyond * case.geometry.spacing_mm > slack_mm).any():
                return False
        return True

    by_structure = list(zip(*(case.shapes for case in cases), strict=True))
    frame = [index for index, shapes in enumerate(by_structure) if all(shapes) and is_organ(shapes)]
    if len(by_structure) == 1 and frame and np.std([s.centre[1:] for s in by_structure[0]], 0).max() > _FIXED_PLACE:
        return []  # a lesion of regular size, which the next scan may have two of
    if not frame or not spans_all(frame):
        return []
    for index in sorted(frame, key=lambda index: sum(shape.voxels for shape in by_structure[index])):
        if (rest := [other for other in frame if other != index]) and spans_all(rest):
            frame = rest
    return frame
