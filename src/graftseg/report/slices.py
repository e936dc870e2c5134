"""A scan's most telling slices with their masks, small enough to go into the page."""

import base64
import io
import json
import zlib
from collections.abc import Callable, Iterable

import numpy as np

from graftseg.labels.maps import Mask
from graftseg.rendering.slices import ScanSlices, Size, informative_slices, reduced, runs
from graftseg.report.findings import Reel, Slide

Masks = Callable[[], Iterable[tuple[Mask, Mask | None]]]
"""Gives each structure's prediction and reference, one structure at a time, as often as it is called."""

_PAGE_BYTES = 19_000_000  # of the 25 MB, the rest being for scores and charts
_MOST_CASE_BYTES = 600_000
_MOST_SLIDES, _USUAL_SLIDES = 128, 16
_LEAST_SLIDE_BYTES = 1000
_BYTES_PER_PX = 0.2
_TINY_PX, _SMALL_PX, _LARGE_PX = 48, 224, 768
_QUALITY = 70


def allowance(cases: int) -> int:
    """The bytes for each case's slides."""
    return min(_PAGE_BYTES // cases, _MOST_CASE_BYTES)


def reel(sections: ScanSlices, masks: Masks, allowed_bytes: int) -> Reel:
    """As many slices as fit. The first is always there, and shrinks until it does."""
    areas = [np.zeros(sections.count, np.intp)]
    for predicted, reference in masks():
        areas.append(sections.areas(predicted))
        if reference is not None:
            areas += [sections.areas(reference), sections.areas(predicted ^ reference)]
    most = int(np.clip(allowed_bytes // _LEAST_SLIDE_BYTES, 1, _MOST_SLIDES))
    indices = informative_slices(np.stack(areas), most)[:most]
    affordable_px = (allowed_bytes / min(sections.count, _USUAL_SLIDES) / _BYTES_PER_PX) ** 0.5
    side_px = int(np.clip(affordable_px, _SMALL_PX, _LARGE_PX))
    while True:
        width, height = map(min, sections.fitted(side_px), sections.native_px, strict=True)
        slides = _slides(sections, masks, indices, (width, height), allowed_bytes)
        if _bytes(slides[0]) <= allowed_bytes or side_px <= _TINY_PX:
            return Reel((width, height), round(sections.aspect, 4), sections.sides, sections.count, slides)
        side_px = side_px * 2 // 3


def _slides(sections: ScanSlices, masks: Masks, indices: list[int], grid: Size, allowed_bytes: int) -> list[Slide]:
    outlines: dict[int, list[list[list[int]]]] = {index: [] for index in indices}
    focus = np.zeros(sections.native_px[::-1], bool)
    for pair in masks():
        held = [mask for mask in pair if mask is not None]
        for index, own in outlines.items():
            own.append([_coded(sections.plane(mask, index), grid) for mask in held])
        for mask in held:
            focus |= sections.plane(mask, indices[0])
    window, slides = sections.window({indices[0]: focus}), []
    for index, own in outlines.items():
        sections.image(index, grid, window).save(image := io.BytesIO(), "WEBP", quality=_QUALITY, method=2)
        packed = zlib.compress(json.dumps(own, separators=(",", ":")).encode(), 9)
        slides.append(Slide(index, sections.caption(index), _text(image.getvalue()), _text(packed)))
        allowed_bytes -= _bytes(slides[-1])
        if allowed_bytes < 0:
            return slides[:-1] or slides
    return slides


def _coded(plane: Mask, grid: Size) -> list[int]:
    """The lengths of the runs outside and inside by turns, each less the last of its kind, since rows are alike."""
    if not plane.any():
        return []
    values, lengths = runs(reduced(plane, grid))
    padded = np.concatenate([[0] * (2 + int(values[0])), lengths])
    encoded: list[int] = (padded[2:] - padded[:-2]).tolist()
    return encoded


def _text(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _bytes(slide: Slide) -> int:
    return len(repr(slide))  # about as long as its JSON
