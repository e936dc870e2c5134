"""Derive a series' grid from the positions of its slices alone, since the tags for spacing and tilt are often wrong."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from graftseg.runtime.errors import DataError
from graftseg.scans.dicom.frames import Frame
from graftseg.scans.dicom.series import Series
from graftseg.scans.geometry import without_shear
from graftseg.scans.limits import MAX_VOXELS, check_size
from graftseg.scans.raster import NativeGrid

MAX_JITTER = 0.2
"""A slice may lie this far from its position on the grid, as a fraction of the gap between slices."""
MAX_DRIFT_PIXELS = 0.5
"""A slice may be shifted by this many pixels within its plane."""
SAME_PLANE_PIXELS = 0.02


@dataclass(frozen=True)
class Stack:
    """The ordered frames of a series: `phases[t][k]` is slice k at time t. A DICOM scan has it as `native.header`."""

    series: Series
    phases: Sequence[Sequence[Frame]]


def stack(series: Series) -> tuple[Stack, NativeGrid]:
    """Return the frames in order, and their grid of (column, row, slice), or of (row, column) for a 2D image."""
    if faults := [instance.fault for instance in series.instances if instance.fault]:
        raise DataError(faults[0] + (f" So it is with {len(faults) - 1} more of its series." if faults[1:] else ""))
    if series.has_segments:
        raise DataError(f"{series}: this is a DICOM {series.first.kind}, not an image. Give the series that it labels.")
    frames = [frame for instance in series.instances for frame in instance.frames]
    first = frames[0]
    check_size(series, (*first.shape[::-1], len(frames) * series.first.samples), MAX_VOXELS)
    if len(series.instances) == 1 and not first.has_position:
        found = Stack(series, [[frame] for frame in frames])
        return found, NativeGrid.of_2d_image(*first.shape, header=found)
    _check_consistent(frames, series)
    planes = group_planes(frames)
    found = Stack(series, _phases(planes, series))
    affine = found.phases[0][0].affine(_step(found.phases[0], series))
    shape = (*first.shape[::-1], len(planes))
    modality = series.first.modality if series.first.modality not in ("", "OT") else None  # OT means "other".
    in_itk = without_shear(affine)
    return found, NativeGrid(shape, affine, header=found, second_affine=in_itk, has_rows=True, modality=modality)


def group_planes(frames: Sequence[Frame]) -> list[list[Frame]]:
    """Group parallel frames by the plane that they lie in, in order along the normal."""
    heights = np.array([frame.position for frame in frames]) @ frames[0].normal
    order = np.argsort(heights, kind="stable")
    starts = np.flatnonzero(np.diff(heights[order]) > SAME_PLANE_PIXELS * min(frames[0].pixel_mm)) + 1
    return [[frames[index] for index in plane] for plane in np.split(order, starts)]


def _check_consistent(frames: Sequence[Frame], series: Series) -> None:
    first = frames[0]
    if without_position := next((frame for frame in frames if not frame.has_position), None):
        raise DataError(
            f"{series}: {without_position} lacks its position, orientation or pixel spacing, so the slices cannot be "
            "stacked. Export the series with those tags."
        )
    for frame in frames:
        drift = max(abs(a / (b or 1) - 1) for a, b in zip(frame.pixel_mm, first.pixel_mm, strict=True))
        if frame.shape != first.shape or not frame.is_parallel(first) or drift * max(first.shape) > MAX_DRIFT_PIXELS:
            raise DataError(
                f"{series}: {frame} differs from {first} in size, pixel spacing or orientation. "
                "Give each stack of slices a folder and a series of its own."
            )


def _phases(planes: Sequence[Sequence[Frame]], series: Series) -> list[list[Frame]]:
    """Split the planes into phases. They form a time series only if all have as many frames, whose tags differ."""
    usual = min(Counter(map(len, planes)).most_common(), key=lambda each: (-each[1], each[0]))[0]
    is_cine = len(series.instances) == len(planes) == 1
    planes = [sorted(plane, key=lambda frame: frame.phase) for plane in planes]
    for plane in planes:
        if len(plane) < usual:
            raise DataError(
                f"{series}: a slice is missing at {_where(plane[0])}, which has {len(plane)} where the others "
                f"have {usual}. Export the whole series again."
            )
        duplicates = [pair for pair in itertools.pairwise(plane) if pair[0].phase == pair[1].phase and not is_cine]
        if duplicates or len(plane) > usual:
            one, other = duplicates[0] if duplicates else plane[-2:]
            raise _duplicate_error(one, other, series)
    return [list(phase) for phase in zip(*planes, strict=True)]


def _step(slices: Sequence[Frame], series: Series) -> NDArray[np.float64]:
    """Return the vector from one slice to the next. With a tilted gantry, it is not along their normal."""
    first, normal = slices[0], slices[0].normal
    if len(slices) == 1:
        return normal * (*first.gaps_mm, 1.0)[0]
    positions = np.array([frame.position for frame in slices])
    gaps = np.diff(positions @ normal)
    usual = float(np.sort(gaps)[(len(gaps) - 1) // 2])
    if gaps.min() < usual / 2 and np.count_nonzero(gaps < usual / 2) == 1:
        raise _duplicate_error(slices[gaps.argmin()], slices[gaps.argmin() + 1], series)
    step: NDArray[np.float64] = (positions[-1] - positions[0]) / len(gaps)
    off = positions - positions[0] - np.arange(len(slices))[:, None] * step
    across = off @ normal
    if gaps.max() > 1.5 * usual or np.abs(across).max() > MAX_JITTER * usual:
        at = int(np.abs(gaps - usual).argmax())
        cause = "a slice is missing" if gaps[at] > 1.5 * usual else "the spacing changes"
        raise DataError(
            f"{series}: {cause} between {_where(slices[at])} and {_where(slices[at + 1])}, which are "
            f"{gaps[at]:.4g} mm apart where most are {usual:.4g}. Export the whole series, evenly spaced."
        )
    drift = np.linalg.norm(off - np.outer(across / (step @ normal), step), axis=1)
    drift = np.minimum(drift, np.linalg.norm(off - np.outer(across, normal), axis=1))
    if drift.max() > MAX_DRIFT_PIXELS * min(first.pixel_mm):
        raise DataError(
            f"{series}: {_where(slices[drift.argmax()])} is shifted by {drift.max():.3g} mm within its plane, "
            "so the slices form no grid. Resample the series to one."
        )
    return step


def _duplicate_error(one: Frame, other: Frame, series: Series) -> DataError:
    return DataError(f"{series}: a slice is doubled: {_where(one)} and {other} lie in one plane. Remove one of them.")


def _where(frame: Frame) -> str:
    """Describe a frame by its name and its coordinate along the patient's axis that is nearest its normal."""
    axis = int(np.abs(frame.normal).argmax())
    return f"{frame} ({'xyz'[axis]} = {frame.position[axis]:g} mm)"
