"""Bounding boxes."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Box = tuple[slice, ...]


def boxes(labels: NDArray[Any], groups: Iterable[Iterable[int]]) -> list[Box | None]:
    """For each group of label values, the box around its voxels. None where it has none."""
    from scipy import ndimage

    singles = dict(enumerate(ndimage.find_objects(labels), 1))
    return [enclosing_box(singles.get(int(value)) for value in group) for group in groups]


def enclosing_box(parts: Iterable[Box | None]) -> Box | None:
    axes = zip(*filter(None, parts), strict=True)
    return tuple(slice(min(span.start for span in axis), max(span.stop for span in axis)) for axis in axes) or None


def box_around(mask: NDArray[np.bool_]) -> Box | None:
    return boxes(mask.view(np.uint8), [[1]])[0]
