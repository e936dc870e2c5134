"""Blank borders around a 2D image. Images are scaled by their area, so a wide border would shrink what they show."""

import numpy as np
from numpy.typing import NDArray

from graftseg.config.prediction import Inference
from graftseg.labels.boxes import Box
from graftseg.scans import Scan

_COMPRESSION_NOISE = 0.04  # of the range of values
_STRAIGHT = 0.4  # the content has straight sides if it fills this share of its bounding box's outline
_LEAST_SIDE_PX = 16


def content_box(scan: Scan, usual_share: float | None, settings: Inference) -> Box | None:
    """Return the part of an image to segment, or None unless its content fills much less than in the training images.

    Where their `usual_share` is not known, a border counts as padding if it has straight inner edges, and takes
    about half of the image or more.
    """
    found = _content(scan) if scan.is_2d else None
    if found is None:
        return None
    (start, stop, is_straight), shape = found, np.array(scan.geometry.shape[1:])
    share = (stop - start).prod() / shape.prod()
    if share > (settings.padded_below * usual_share if usual_share else settings.padded_below_if_unknown * is_straight):
        return None
    if usual_share and not (is_straight and usual_share > settings.padded_below):
        size = np.minimum((stop - start) / usual_share**0.5, shape).astype(int)
        start = ((start + stop - size) // 2).clip(0, shape - size)
        stop = start + size
    return slice(0, 1), *map(slice, start.tolist(), stop.tolist(), strict=True)


def content_share(scan: Scan) -> float:
    """Return the share of an image that is not a blank border."""
    found = _content(scan)
    return float((found[1] - found[0]).prod() / scan.pixels[0].size) if found else 1.0


def _content(scan: Scan) -> tuple[NDArray[np.intp], NDArray[np.intp], bool] | None:
    """Return the corners of what lies inside a black or a white border, and whether its sides are straight."""
    planes = scan.pixels[:, 0]
    low, high = planes.min(), planes.max()
    sides = planes[:, 0], planes[:, -1], planes[..., 0], planes[..., -1]
    found = None
    for tolerance in (0, _COMPRESSION_NOISE * (high - low)):
        for blank in (low, high):
            if not any(np.abs(side - blank).max() <= tolerance for side in sides):
                continue
            contrast = planes.max(0) - low if blank == low else high - planes.min(0)
            filled = contrast > tolerance
            # Compression leaves ripples in the border, beside its edge. They are faint on average.
            rows, columns = (
                np.flatnonzero(contrast.sum(axis) > tolerance * filled.any(1 - axis).sum()) for axis in (1, 0)
            )
            if min(len(rows), len(columns)) < _LEAST_SIDE_PX:
                continue
            start, stop = np.array([rows[0], columns[0]]), np.array([rows[-1], columns[-1]]) + 1
            inner = filled[start[0] : stop[0], start[1] : stop[1]]
            found = start, stop, bool(np.mean([each[[0, -1]].mean() for each in (inner, inner.T)]) > _STRAIGHT)
            if found[2]:
                return found
    return found
