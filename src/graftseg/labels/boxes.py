"""Find the bounding boxes of masks and labels."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Box = tuple[slice, ...]


def boxes(labels: NDArray[Any], groups: Iterable[Iterable[int]]) -> list[Box | None]:
    """Return the bounding box of each group of label values, or None for a group that has no voxel."""
    from scipy import ndimage

    singles = dict(enumerate(ndimage.find_objects(labels), 1))
    return [enclosing_box(singles.get(int(value)) for value in group) for group in groups]


def enclosing_box(parts: Iterable[Box | None]) -> Box | None:
    """Return the smallest box that holds all the given boxes, or None if there is none."""
    axes = zip(*filter(None, parts), strict=True)
    return tuple(slice(min(span.start for span in axis), max(span.stop for span in axis)) for axis in axes) or None


def box_around(mask: NDArray[np.bool_]) -> Box | None:
    """Return the bounding box of a mask, or None if the mask is empty."""
    box: Box = ()
    for axis in range(mask.ndim):
        others = tuple(other for other in range(mask.ndim) if other != axis)
        occupied = np.flatnonzero(mask[box].any(axis=others))
        if not occupied.size:
            return None
        box += (slice(int(occupied[0]), int(occupied[-1]) + 1),)
    return box
