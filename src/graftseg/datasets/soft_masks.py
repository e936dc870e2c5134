"""Binary masks whose edges were blurred, by JPEG or by smooth resizing.

Their levels between dark and bright lie on slopes, whereas a further class or an image has them in patches.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

NOISE = 0.15
"""The share of the bright level that ringing may add to dark or take from bright."""
SLOPE = 0.1
"""The rise and the fall, as a share of the bright level, that a slope shows within `WINDOW` voxels."""
WINDOW = 5
MIN_ON_SLOPES = 0.75
MAX_BETWEEN = 0.3
MAX_FLAT = 0.25


def soft_foreground(values: NDArray[Any]) -> NDArray[np.bool_] | None:
    """Where (Z, Y, X) values are above half of the bright level; None unless they are a blurred binary mask."""
    from scipy import ndimage

    bright = float(np.median(values[values > values.max() / 2]))
    between = (values > NOISE * bright) & (values < (1 - NOISE) * bright)
    if between.mean() > MAX_BETWEEN:
        return None
    if between.any():
        levels = values[between].astype(np.float32)
        rise = ndimage.maximum_filter(values, WINDOW)[between] - levels
        fall = levels - ndimage.minimum_filter(values, WINDOW)[between]
        if np.mean(np.minimum(rise, fall) >= SLOPE * bright) < MIN_ON_SLOPES:
            return None
    return values > bright / 2


def has_flat_levels(values: NDArray[Any]) -> bool:
    """Whether the levels strictly between 0 and the top mostly lie in even patches, as classes do."""
    from scipy import ndimage

    inner = (values > 0) & (values < values.max())
    flat = ndimage.maximum_filter(values, 3)[inner] == ndimage.minimum_filter(values, 3)[inner]
    return bool(flat.mean() > MAX_FLAT)


def soft_colour(rgb: NDArray[Any]) -> tuple[NDArray[np.bool_], NDArray[np.bool_]] | None:
    """For (3, Z, Y, X) values that are one blurred colour on black: where it is, and its lit components."""
    from scipy import ndimage

    foreground = soft_foreground(rgb.max(axis=0))
    if foreground is None:
        return None
    core = ndimage.minimum_filter(foreground, WINDOW)
    colours = rgb[:, core if core.any() else foreground].astype(np.float32)
    typical = np.median(colours, axis=1)
    is_other = np.abs(colours - typical[:, None]).max(axis=0) > typical.max() / 3
    return None if is_other.mean() > 0.005 else (foreground, typical > typical.max() / 2)
