"""Encoding a scan's most informative slices, with their masks, compactly enough to embed them in the page."""

import base64
import io
import json
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from graftseg.labels.maps import Mask
from graftseg.rendering.slices import ScanSlices, Size, informative_slices, max_pooled, run_lengths

MaskPair = tuple[str, Mask, Mask | None]
"""A structure's name, its predicted mask, and its reference mask if the case is labelled."""

Masks = Callable[[], Iterable[MaskPair]]
"""A function that builds a case's masks anew, one structure at a time, so that they never all exist at once."""

_PAGE_BYTES = 19_000_000  # The rest of the page's 25 MB is for scores and charts.
_MAX_CASE_BYTES = 600_000
_MAX_SLICES, _TYPICAL_SLICES = 128, 16
_MIN_SLICE_BYTES = 1000
_BYTES_PER_PX = 0.2
_TINY_PX, _SMALL_PX, _LARGE_PX = 48, 224, 768
_WEBP_QUALITY = 70


@dataclass(frozen=True)
class EncodedSlice:
    """One slice. `image` is WebP, and `masks` is deflated JSON of run lengths. Both are in base64."""

    index: int
    caption: str
    image: str
    masks: str

    @property
    def size_bytes(self) -> int:
        return len(repr(self))  # This is about as long as its JSON.


@dataclass(frozen=True)
class SliceStack:
    """Some of a scan's `count` slices, the most informative first, on a `grid` (width, height)."""

    grid: Size
    aspect: float
    sides: str
    count: int
    slices: Sequence[EncodedSlice]


def bytes_per_case(cases: int) -> int:
    """Return how many bytes each case's slices may take, in a report with this many cases."""
    return min(_PAGE_BYTES // cases, _MAX_CASE_BYTES)


def encode_slices(slices: ScanSlices, masks: Masks, allowed_bytes: int) -> SliceStack:
    """Encode as many slices as fit. The first is always included, at a lower resolution if necessary."""
    areas = [np.zeros(slices.count, np.intp)]
    for _, predicted, reference in masks():
        areas.append(slices.areas(predicted))
        if reference is not None:
            areas += [slices.areas(reference), slices.areas(predicted ^ reference)]
    count = int(np.clip(allowed_bytes // _MIN_SLICE_BYTES, 1, _MAX_SLICES))
    indices = informative_slices(np.stack(areas), count)[:count]
    affordable_px = (allowed_bytes / min(slices.count, _TYPICAL_SLICES) / _BYTES_PER_PX) ** 0.5
    side_px = int(np.clip(affordable_px, _SMALL_PX, _LARGE_PX))
    while True:
        width, height = map(min, slices.display_size(side_px), slices.native_px, strict=True)
        encoded = _encode(slices, masks, indices, (width, height), allowed_bytes)
        if encoded[0].size_bytes <= allowed_bytes or side_px <= _TINY_PX:
            return SliceStack((width, height), round(slices.aspect, 4), slices.sides, slices.count, encoded)
        side_px = side_px * 2 // 3


def _encode(slices: ScanSlices, masks: Masks, indices: list[int], grid: Size, allowed_bytes: int) -> list[EncodedSlice]:
    """Encode these slices in order until the bytes run out. The masks of the first decide the intensity window."""
    codes: dict[int, list[list[list[int]]]] = {index: [] for index in indices}
    foreground = np.zeros(slices.native_px[::-1], bool)
    for _, *pair in masks():
        present = [mask for mask in pair if mask is not None]
        for index in indices:
            codes[index].append([_run_length_code(slices.plane(mask, index), grid) for mask in present])
        for mask in present:
            foreground |= slices.plane(mask, indices[0])
    window, encoded = slices.window({indices[0]: foreground}), []
    for index in indices:
        slices.image(index, grid, window).save(image := io.BytesIO(), "WEBP", quality=_WEBP_QUALITY, method=2)
        deflated = zlib.compress(json.dumps(codes[index], separators=(",", ":")).encode(), 9)
        texts = (base64.b64encode(content).decode() for content in (image.getvalue(), deflated))
        encoded.append(EncodedSlice(index, slices.caption(index), *texts))
        allowed_bytes -= encoded[-1].size_bytes
        if allowed_bytes < 0:
            return encoded[:-1] or encoded
    return encoded


def _run_length_code(plane: Mask, grid: Size) -> list[int]:
    """Return the lengths of the alternating background and foreground runs.

    Each is stored as its difference from the previous run of its kind, which deflates well, since rows are alike.
    """
    if not plane.any():
        return []
    values, lengths = run_lengths(max_pooled(plane, grid))
    padded = np.concatenate([[0] * (2 + int(values[0])), lengths])
    differences: list[int] = (padded[2:] - padded[:-2]).tolist()
    return differences
