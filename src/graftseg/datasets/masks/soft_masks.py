"""Recover binary masks whose edges were blurred, by JPEG or by smooth resizing.

In such a mask, the levels between dark and bright lie on slopes down to the dark. A further class or an image has flat
patches of those levels instead.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

NOISE = 0.15
"""Ringing may add this fraction of the bright level to dark pixels, or take it from bright ones."""
SLOPE = 0.1
"""A slope rises and falls by at least this fraction of the bright level within `WINDOW` voxels."""
WINDOW = 5
MIN_ON_SLOPES = 0.75
MAX_BETWEEN = 0.3
"""At most this fraction of the whole image may lie between dark and bright."""
MAX_EDGE_WIDTH = 1 / 64
"""A slope may lie this far from the dark, as a fraction of the image's side."""
MAX_OVERSHOOT = 0.02
MAX_FLAT = 0.25
MAX_OTHER_COLOUR = 0.005


def soft_foreground(values: NDArray[Any], is_lossy: bool = False) -> NDArray[np.bool_] | None:
    """Threshold (Z, Y, X) values at half the bright level, or return None if they are not a blurred binary mask."""
    from scipy import ndimage

    bright = _bright_level(values)
    mean = ndimage.uniform_filter(values, 3, output=np.float32)
    # JPEG's ringing averages out. So would a class one pixel wide, which a lossless mask can have.
    low, high = (np.minimum(values, mean), np.maximum(values, mean)) if is_lossy else (values, values)
    between = (low > NOISE * bright) & (high < (1 - NOISE) * bright)
    brighter = np.count_nonzero(low > (1 + NOISE) * bright)
    if is_lossy and brighter > MAX_OVERSHOOT * np.count_nonzero(low > bright / 2):
        return None
    if between.mean() > MAX_BETWEEN:
        return None
    if between.any():
        levels = values[between].astype(np.float32)
        rise = ndimage.maximum_filter(values, WINDOW)[between] - levels
        fall = levels - ndimage.minimum_filter(values, WINDOW)[between]
        reach = max(WINDOW, round(MAX_EDGE_WIDTH * max(values.shape)))
        near_dark = ndimage.minimum_filter(mean, 2 * reach + 1)[between] <= NOISE * bright
        if np.mean((np.minimum(rise, fall) >= SLOPE * bright) & near_dark) < MIN_ON_SLOPES:
            return None
    return values > bright / 2


def has_flat_levels(values: NDArray[Any]) -> bool:
    """Return whether the levels other than 0 and the bright one lie in even patches, as classes do."""
    from scipy import ndimage

    inner = (values > 0) & (values != _bright_level(values))
    flat = ndimage.maximum_filter(values, 3)[inner] == ndimage.minimum_filter(values, 3)[inner]
    return bool(flat.mean() > MAX_FLAT)


def _bright_level(values: NDArray[Any]) -> float:
    """Return the level of the foreground. It is not the greatest value, since ringing overshoots."""
    return float(np.median(values[values > 0.75 * values.max()]))


def soft_colour(rgb: NDArray[Any], is_lossy: bool) -> tuple[NDArray[np.bool_], NDArray[np.bool_]] | None:
    """If (3, Z, Y, X) values are one blurred colour on black, return its mask and which of R, G and B are lit."""
    from scipy import ndimage

    foreground = soft_foreground(rgb.max(axis=0), is_lossy)
    if foreground is None:
        return None
    core = ndimage.minimum_filter(foreground, WINDOW)
    colours = rgb[:, core if core.any() else foreground].astype(np.float32)
    typical = np.median(colours, axis=1)
    is_other = np.abs(colours - typical[:, None]).max(axis=0) > typical.max() / 3
    return None if is_other.mean() > MAX_OTHER_COLOUR else (foreground, typical > typical.max() / 2)
