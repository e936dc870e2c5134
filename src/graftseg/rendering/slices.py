"""A scan's slices for display: their orientation, proportions and intensity window, and which of them to show."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from graftseg.labels.maps import Mask
from graftseg.labels.runs import run_starts
from graftseg.scans import Geometry, Scan
from graftseg.scans.modality import acquired_axis, is_hounsfield, sample

Size = tuple[int, int]
"""Width and height in pixels."""

_SIDES = ("RLAP", "RLSI", "APSI")
_SOFT_TISSUE_HU = (-160.0, 240.0)
_MARGIN_HU = 60.0
_MIN_AREA_SHARE = 0.3  # A slice shows a structure well if it has this share of the structure's largest area.


class ScanSlices:
    """The slices across the axis along which a scan was acquired. `count` includes those of all its `frames`.

    They are in radiological orientation: the front or the head at the top, and the patient's right, or the face,
    on the left. `sides` names what lies left, right, above and below. `aspect` is width over height.
    """

    def __init__(self, scan: Scan, frames: int = 1) -> None:
        self._scan, self.frames, self.axis = scan, frames, acquired_axis(scan)
        shape, spacing = list(scan.geometry.shape), list(scan.geometry.spacing_mm)
        self.depth, _ = shape.pop(self.axis), spacing.pop(self.axis)
        self.count, self.native_px = frames * self.depth, (shape[1], shape[0])
        self.aspect = shape[1] * spacing[1] / (shape[0] * spacing[0])
        self.sides = "" if scan.is_2d else _SIDES[self.axis]
        self._is_colour = scan.is_2d and frames == 1 and len(scan.pixels) == 3
        to_file = scan.geometry.index_map(Geometry(scan.geometry.shape, scan.native.affine))
        self._is_reversed = to_file[:3, self.axis].sum() < 0

    def plane(self, volume: NDArray[Any], index: int) -> NDArray[Any]:
        """Return one slice (rows, columns) of an array (Z, Y, X) or (T, Z, Y, X), without copying it."""
        frame, z = divmod(index, self.depth)
        plane: NDArray[Any] = (volume if volume.ndim == 3 else volume[frame])[(slice(None),) * self.axis + (z,)]
        return plane[::-1] if self.axis else plane

    def planes(self, volume: NDArray[Any]) -> Iterator[NDArray[Any]]:
        return (self.plane(volume, index) for index in range(self.count))

    def areas(self, mask: Mask) -> NDArray[np.intp]:
        """Count the mask's pixels in each slice."""
        return np.array([np.count_nonzero(plane) for plane in self.planes(mask)])

    def caption(self, index: int) -> str:
        """Return a text such as "slice 2 of 9". Slices are counted from 1, in the file's own order."""
        frame, z = divmod(index, self.depth)
        number = self.depth - z if self._is_reversed else z + 1
        parts = (("frame", frame + 1, self.frames), ("slice", number, self.depth))
        return ", ".join(f"{noun} {at} of {count}" for noun, at, count in parts if count > 1)

    def display_size(self, side_px: int) -> Size:
        """Return the size that has the slices' true proportions and this longer side."""
        return max(round(side_px * min(self.aspect, 1)), 1), max(round(side_px / max(self.aspect, 1)), 1)

    def window(self, masks: Mapping[int, Mask]) -> tuple[float, float]:
        """Return the values for black and white. CT's soft-tissue window widens to cover `masks`, by slice index."""
        pixels = self._scan.pixels
        values = sample(pixels if self._is_colour else pixels[0])
        darkest, low, high, brightest = np.percentile(values.astype(float), [0, 0.5, 99.5, 100]).tolist()
        if is_hounsfield(self._scan):
            inside = np.concatenate([[0], *(sample(self.plane(pixels, i)[mask]) for i, mask in masks.items())])
            low, high = np.percentile(inside, [10, 90]).tolist()
            return max(min(low - _MARGIN_HU, _SOFT_TISSUE_HU[0]), darkest), max(high + _MARGIN_HU, _SOFT_TISSUE_HU[1])
        if self._scan.is_2d and darkest >= 0 and 32 < brightest <= 255:  # An 8-bit image is shown as it is.
            return 0, 255
        return (low, high) if high > low else (darkest, brightest if brightest > darkest else darkest + 1)

    def image(self, index: int, size: Size, window: tuple[float, float]) -> Image.Image:
        """Render one slice: in colour for an RGB image, and otherwise the first channel in grey."""
        (low, high), pixels = window, self._scan.pixels
        # Subsample a large photograph to twice the final size, which leaves enough pixels to average.
        across, down = (max(native // (2 * wanted), 1) for native, wanted in zip(self.native_px, size, strict=True))
        bands = []
        for channel in pixels if self._is_colour else [pixels]:
            plane = self.plane(channel, index)[down // 2 :: down, across // 2 :: across]
            grey = (plane.astype(np.float32) - low) * (255 / (high - low))
            bands.append(Image.fromarray(grey.clip(0, 255).round().astype(np.uint8)))
        return Image.merge("RGB" if self._is_colour else "L", bands).resize(size, Image.Resampling.BICUBIC)


def max_pooled(plane: NDArray[Any], size: Size) -> NDArray[Any]:
    """Shrink a slice to at most this size by max pooling, so that no small lesion is lost."""
    width, height = size
    if len(plane) > height:
        plane = np.stack([rows.max(0) for rows in np.split(plane, np.arange(1, height) * len(plane) // height)])
    if plane.shape[1] > width:
        plane = np.maximum.reduceat(plane, np.arange(width) * plane.shape[1] // width, 1)
    return plane


def run_lengths(plane: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """Return the value and the length of each run of equal pixels, row after row."""
    starts = run_starts(plane)
    return plane.flat[starts], np.diff(starts, append=plane.size)


def informative_slices(areas: NDArray[Any], wanted: int) -> list[int]:
    """Choose slices to show, the most informative first, from the structures' `areas` (structures, slices).

    First come as many as it takes to show every structure well, even if that is more than `wanted`. Then come
    slices through parts that are not yet shown, such as a second lesion, and then those in the widest gaps.
    """
    count = areas.shape[1]
    areas = areas[areas.any(1)]
    shares = areas / areas.max(1, keepdims=True)
    chosen: list[int] = []
    while len(shares):
        chosen.append(int((shares * (shares >= _MIN_AREA_SHARE)).sum(0).argmax()))
        shares = shares[shares[:, chosen[-1]] < _MIN_AREA_SHARE]
    parts = [(row[start:stop], start) for row in areas for start, stop in _spans(row > 0)]
    for part, start in sorted(parts, key=lambda each: -each[0].sum()):
        if len(chosen) < wanted and not any(start <= index < start + len(part) for index in chosen):
            chosen.append(int(start + part.argmax()))
    has_structure, indices = areas.any(0), np.arange(count)
    while len(chosen) < min(wanted, count):
        gaps = np.abs(indices[:, None] - [-1, count, *chosen]).min(1)
        structure_gaps = gaps * has_structure
        chosen.append(int((structure_gaps if structure_gaps.any() else gaps).argmax()))
    return chosen


def _spans(flags: Mask) -> NDArray[np.intp]:
    """Return the start and the stop of each run of True, as (runs, 2)."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
