"""Read a mask file as codes: whole numbers that stand for its classes, however they were saved.

A code is the label value or grey level itself, or `COLOUR` plus a packed RGB colour.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graftseg.datasets.masks.soft_masks import NOISE, has_flat_levels, soft_colour, soft_foreground
from graftseg.datasets.structures import MAX_LABEL_VALUE
from graftseg.labels.maps import LabelMap
from graftseg.labels.runs import distinct, run_starts
from graftseg.runtime.errors import DataError
from graftseg.scans import NativeGrid, Raster, Source, read_raster
from graftseg.scans.limits import MAX_STRUCTURES

COLOUR = MAX_LABEL_VALUE + 1
WHITE = 255
ROUNDING_TOLERANCE = 0.25
MAX_UNROUNDED = 0.01
"""This fraction of the labelled voxels may be further than `ROUNDING_TOLERANCE` from a whole number."""
MIN_RINGING_LEVELS = 8
FEW_LEVELS = 16
MAX_ROUGHNESS = 0.4
"""In a mask of more than `FEW_LEVELS`, this fraction of the labelled voxels may differ from their neighbour."""


@dataclass(frozen=True, eq=False)
class MaskFile:
    """A mask's `codes` (Z, Y, X) on the file's own grid, the codes that are `found`, and their palette `indices`."""

    path: Source
    grid: NativeGrid
    codes: LabelMap
    found: tuple[int, ...]
    indices: Mapping[int, int] = field(default_factory=dict)


def read_mask(path: Source, frame: int | None = None, known: Set[int] = frozenset()) -> MaskFile:
    """Read the mask in a file, or in one `frame` of it. A file of only `known` values is a mask, however speckled."""
    raster = read_raster(path)
    if raster.native.is_2d:
        return _mask_2d(raster, path, known)
    count = len(raster.values)
    if (count > 1) if frame is None else (not raster.may_be_time or frame >= count):
        raise DataError(
            f"{path}: its fourth axis has length {count}, which does not fit its image. Save one label map "
            "for each frame of the image, or a file for each structure."
        )
    return _checked(path, raster.native, _whole_numbers(raster.values[frame or 0], path), known)


def describe(code: int) -> str:
    return f"#{code - COLOUR:06x}" if code >= COLOUR else str(code)


def _not_a_mask(path: Source, reason: str) -> DataError:
    return DataError(
        f"{path}: this looks like an image or a blurred mask, not a label map: {reason}. "
        "Give the mask itself, saved without loss and resized by nearest neighbour only."
    )


def _whole_numbers(values: NDArray[Any], path: Source) -> LabelMap:
    if values.dtype.kind == "f":
        values = np.nan_to_num(values, nan=0)
        rounded = np.rint(values)
        unrounded = np.count_nonzero(np.abs(values - rounded) > ROUNDING_TOLERANCE)
        if unrounded > MAX_UNROUNDED * np.count_nonzero(rounded):
            # Between 0 and a larger label, a blurred edge could as well be a rim of the labels below it.
            is_binary = rounded.max() == 1 or abs(values.max() / WHITE - 1) < ROUNDING_TOLERANCE
            foreground = soft_foreground(values) if is_binary else None
            if foreground is None:
                raise _not_a_mask(path, "its values are not whole numbers")
            return foreground * np.uint8(1 if rounded.max() == 1 else WHITE)
        values = rounded
    low, high = values.min(), values.max()
    if low < 0 or high > MAX_LABEL_VALUE:
        raise DataError(
            f"{path}: its values run from {low:g} to {high:g}, but labels run from 0 to {MAX_LABEL_VALUE}. "
            "Renumber them or, if this is an image, give its mask."
        )
    return np.ascontiguousarray(values, np.min_scalar_type(int(high)))


def _checked(path: Source, grid: NativeGrid, codes: LabelMap, known: Set[int]) -> MaskFile:
    """Check a losslessly saved mask. A blurred binary mask is thresholded, and an image is refused."""
    found = distinct(codes)
    if known >= set(found):
        return MaskFile(path, grid, codes, found)
    top = found[-1]
    may_be_blurred = (
        (WHITE // 2 < top < COLOUR if grid.is_2d else top == WHITE)
        and any(0 < level < top / 2 for level in found)
        and found[-2] > top / 2
        and (len(found) > MIN_RINGING_LEVELS or any(NOISE < level / top < 1 - NOISE for level in found))
    )
    if may_be_blurred and not has_flat_levels(codes) and (foreground := soft_foreground(codes)) is not None:
        return _two_classes(path, grid, foreground, WHITE)
    if len(found) > MAX_STRUCTURES + 1 or (
        len(found) > FEW_LEVELS and (_roughness(codes) > MAX_ROUGHNESS or _has_blends(codes, found))
    ):
        raise _not_a_mask(path, f"it has {len(found)} different values")
    return MaskFile(path, grid, codes, found)


def _roughness(codes: LabelMap) -> float:
    """Return how often a labelled voxel differs from its labelled neighbour in the row, ignoring the lowest level."""
    rows = np.squeeze(codes)
    left, right = rows[..., :-1], rows[..., 1:]
    inside = np.minimum(left, right) > codes.min()
    return float(np.count_nonzero(inside & (left != right)) / max(int(np.count_nonzero(inside)), 1))


def _two_classes(path: Source, grid: NativeGrid, foreground: NDArray[np.bool_], code: int) -> MaskFile:
    codes = foreground.astype(np.min_scalar_type(code))
    codes *= code
    return MaskFile(path, grid, codes, distinct(codes))


def _mask_2d(raster: Raster, path: Source, known: Set[int]) -> MaskFile:
    grid, shown = raster.native, _visible(raster)
    if raster.is_lossy and shown.max() == shown.min() < NOISE * WHITE:  # JPEG may lift black a little.
        return _two_classes(path, grid, np.zeros(shown.shape[1:], np.bool_), WHITE)
    if len(shown) == 1 and raster.is_lossy and shown.max() > 1:
        foreground = soft_foreground(shown[0], is_lossy=True) if shown.max() > WHITE // 4 else None
        if foreground is None:
            raise _not_a_mask(path, "JPEG can hold only a mask of two classes, such as 0 and 255")
        return _two_classes(path, grid, foreground, WHITE)
    codes = _whole_numbers(shown[0], path) if len(shown) == 1 else _colour_codes(shown)
    if len(shown) > 1 and (raster.is_lossy or _has_blends(codes, distinct(codes))):
        if soft := soft_colour(shown, raster.is_lossy):
            foreground, lit = soft
            return _two_classes(path, grid, foreground, int(_colour_codes(lit[:, None] * WHITE)[0]))
        if raster.is_lossy:
            raise _not_a_mask(path, "JPEG has blended its colours")
    mask = _checked(path, grid, codes, known)
    return mask if raster.palette is None or mask.codes is not codes else _with_indices(mask, raster)


def _has_blends(codes: LabelMap, found: tuple[int, ...]) -> bool:
    """Return whether most codes occur only on edges, and never fill a square of four pixels."""
    planes = np.atleast_2d(np.squeeze(codes))
    corner = planes[..., :-1, :-1]
    is_solid = (corner == planes[..., 1:, :-1]) & (corner == planes[..., :-1, 1:])
    solid = corner[is_solid & (corner == planes[..., 1:, 1:])]
    return solid.size > 0 and 2 * len(distinct(solid)) < len(found)


def _visible(raster: Raster) -> NDArray[Any]:
    """Return the 2D image's (1 or 3, Z, Y, X) values, with transparent pixels made black."""
    shown, alpha = raster.intensities(), raster.alpha
    if alpha is None or alpha.min() > 0:
        return shown
    if not alpha.any():  # This is either an empty layer, or an alpha channel that was never filled.
        return np.zeros_like(shown[:1]) if (shown == shown[:, :1, :1, :1]).all() else shown
    has_soft_edges = _has_blends(alpha, distinct(alpha))
    opaque = alpha > (alpha.max() / 2 if has_soft_edges else 0)
    visible: NDArray[Any] = shown * opaque
    return visible if visible.any() else opaque[None] * np.uint8(WHITE)


def _colour_codes(rgb: NDArray[Any]) -> LabelMap:
    red, green, blue = (rgb >> 8 if rgb.dtype == np.uint16 else rgb).astype(np.uint32)
    codes: LabelMap = np.where((red == green) & (red == blue), red, COLOUR + (red << 16 | green << 8 | blue))
    return codes


def _with_indices(mask: MaskFile, raster: Raster) -> MaskFile:
    """Add the palette indices. As tools reorder palettes, colours identify classes unless indices share one."""
    indices = np.ascontiguousarray(raster.values[0])
    used = distinct(indices)
    if len(used) > len(mask.found) and raster.alpha is None:
        return replace(mask, codes=indices, found=used)
    starts = run_starts(indices)
    firsts = starts[np.unique(indices.flat[starts], return_index=True)[1]]
    table = dict(zip(mask.codes.flat[firsts].tolist(), used, strict=True))
    return replace(mask, indices=table)
