"""Read a DICOM Segmentation, which may be binary, fractional or a label map, on whichever grid it was saved."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from graftseg.runtime.errors import DataError
from graftseg.scans.alignment import align_binary
from graftseg.scans.dicom.files import parsing, read_dataset
from graftseg.scans.dicom.frames import Frame, functional_group, read_frames
from graftseg.scans.dicom.stacking import MAX_DRIFT_PIXELS, MAX_JITTER, Stack, group_planes
from graftseg.scans.geometry import LPS_TO_RAS
from graftseg.scans.limits import MAX_STRUCTURES, MAX_VOXELS, check_count, check_size
from graftseg.scans.raster import NativeGrid
from graftseg.scans.scan import Scan
from graftseg.scans.segments import BinaryMask, StoredSegment, stored_name

if TYPE_CHECKING:
    from pydicom import Dataset


def find_segments(path: Path) -> list[StoredSegment]:
    with parsing(path):
        dataset = read_dataset(path)
        check_count(path, len(dataset.SegmentSequence), "segments", MAX_STRUCTURES)
        names = {int(each.SegmentNumber): each.get("SegmentLabel") for each in dataset.SegmentSequence}
        if dataset.SegmentationType == "LABELMAP":
            names.pop(dataset.get("PixelPaddingValue", 0), None)  # This segment is the background.
    reader = _Reader(dataset, path)
    return [StoredSegment(stored_name(name, n), functools.partial(reader.mask, n)) for n, name in names.items()]


class _Reader:
    def __init__(self, dataset: Dataset, path: Path) -> None:
        self.dataset, self.path = dataset, path
        self.is_label_map = dataset.SegmentationType == "LABELMAP"

    @functools.cached_property
    def frames(self) -> dict[int | None, list[Frame]]:
        """The frames by segment number. A label map's frames hold all segments, and are under the key None."""
        frames: dict[int | None, list[Frame]] = defaultdict(list)
        for frame in read_frames(self.dataset, self.path):
            group = functional_group(self.dataset, frame.index, "SegmentIdentificationSequence")
            frames[None if self.is_label_map else int(group.ReferencedSegmentNumber)].append(frame)
        return frames

    def mask(self, number: int, scan: Scan) -> BinaryMask:
        with parsing(self.path):
            frames = self.frames[None if self.is_label_map else number]
            if not frames:
                return np.zeros(scan.geometry.shape, np.bool_)
            if len(frames) == 1 and not frames[0].has_position:
                flat = NativeGrid.of_2d_image(*frames[0].shape)
                return align_binary(self._plane(frames[0], number)[None], flat, scan, self.path)
            indices, grid = _grid(frames, scan)
            values = np.zeros(grid.shape[::-1], np.bool_)
            filled = set()
            for frame, index in zip(frames, indices, strict=True):
                plane = self._plane(frame, number)
                if index in filled and not np.array_equal(values[index], plane):
                    raise DataError(
                        f"{self.path}: segment {number} has differing frames in one plane, as for a time series. "
                        "Export a SEG and a series for each time."
                    )
                values[index] = plane
                filled.add(index)
        return align_binary(grid.orientation.to_canonical(values.T[..., None])[0], grid, scan, self.path)

    def _plane(self, frame: Frame, number: int) -> BinaryMask:
        from pydicom.pixels.utils import pixel_array

        dataset, size = self.dataset, math.prod(frame.shape)
        stored: NDArray[Any]
        if dataset.BitsAllocated == 1 and not dataset.file_meta.TransferSyntaxUID.is_compressed:
            # A frame may start within a byte, though some writers pad each to a whole one.
            count, padded = int(dataset.get("NumberOfFrames") or 1), 8 * math.ceil(size / 8)
            is_padded = 16 * math.ceil(count * size / 16) < 8 * len(dataset.PixelData) >= count * padded
            first, skipped = divmod(frame.index * (padded if is_padded else size), 8)
            packed = np.frombuffer(dataset.PixelData, np.uint8, math.ceil((skipped + size) / 8), first)
            stored = np.unpackbits(packed, bitorder="little")[skipped : skipped + size].reshape(frame.shape)
        else:
            stored = pixel_array(dataset, index=frame.index, raw=True)
        if self.is_label_map:
            return np.equal(stored, number)
        return stored > (dataset.MaximumFractionalValue / 2 if dataset.SegmentationType == "FRACTIONAL" else 0)


def _own_gap(frame: Frame, scan: Scan) -> tuple[float, ...]:
    """Return the slice gap that a SEG states, unless it only repeats its series' tags, which may be wrong."""
    source = scan.native.header
    is_copied = isinstance(source, Stack) and frame.gaps_mm == source.phases[0][0].gaps_mm[-len(frame.gaps_mm) :]
    return () if is_copied else frame.gaps_mm[:1]


def _grid(frames: Sequence[Frame], scan: Scan) -> tuple[list[int], NativeGrid]:
    """Return each frame's slice index, and a grid that holds the frames.

    Writers leave out empty frames, so the gaps between frames do not show the spacing.
    """
    path, normal = frames[0].path, frames[0].normal
    if all(frame.is_parallel(frames[0]) for frame in frames):
        planes = group_planes(frames)
        first, last = planes[0][0], planes[-1][0]
        offsets = np.array([frame.position for frame in frames]) - first.position
        heights, span = offsets @ normal, np.subtract(last.position, first.position)
        slant = span / (span @ normal) if len(planes) > 1 else normal
        is_straight = np.abs(offsets - np.outer(heights, slant)).max() < MAX_DRIFT_PIXELS * min(first.pixel_mm)
        scan_gap = np.abs(normal @ (LPS_TO_RAS @ scan.geometry.affine)[:3, :3]).max()
        nearest = np.diff([np.dot(plane[0].position, normal) for plane in planes]).min(initial=math.inf)
        for gap in (*_own_gap(first, scan), scan_gap, nearest) if is_straight else ():
            if count := round(float(span @ normal / gap)):
                gap = span @ normal / count  # The tag's rounding error would add up.
            indices = np.rint(heights / gap)
            if np.abs(heights / gap - indices).max() < MAX_JITTER and len(set(indices)) == len(planes):
                shape = (*first.shape[::-1], count + 1)
                check_size(path, shape, MAX_VOXELS)
                return indices.astype(int).tolist(), NativeGrid(shape, first.affine(slant * gap))
    raise DataError(f"{path}: its frames do not lie on one regular grid. Export it on the grid of its series.")
