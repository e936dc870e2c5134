"""Examples without any structure, cut from labelled 2D images.

Training sets rarely hold a case without the finding, so a network would learn that every image has one. A crop is
scaled and normalised as an image of its own, as a close-up of healthy tissue would be.
"""

import numpy as np

from graftseg.inference.padding import cropped
from graftseg.scans import Scan
from graftseg.training.crops.coding import Coded

_SIDES = 0.12, 0.7  # shares of the image's
_TRIES = 40
_LEAST_SIDE_PX = 12
_BLANK = 0.04  # of the range of values


def negative_crop(scan: Scan, coded: Coded, rng: np.random.Generator) -> Scan | None:
    """A random part of the image in which every pixel is known to be background. None if there is no room for one."""
    if not (scan.is_picture and all(coded.drawn)):
        return None
    shape, low, high = np.array(scan.geometry.shape[1:]), scan.pixels.min(), scan.pixels.max()
    for _ in range(_TRIES):
        size = (np.exp(rng.uniform(*np.log(_SIDES)) + rng.uniform(-0.2, 0.2, 2)) * shape).astype(int)
        start = rng.integers(shape - size + 1)
        box = slice(0, 1), *map(slice, start.tolist(), (start + size).tolist())
        if size.min() >= _LEAST_SIDE_PX and not coded.codes[box].any():
            crop = cropped(scan, box)
            if (crop.pixels.max(0) > low + _BLANK * (high - low)).mean() > 0.5:
                return crop
    return None
