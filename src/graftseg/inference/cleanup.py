"""Removing stray pieces of the structures that came in one piece in the training labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Box = tuple[slice, ...]

_KEPT_SHARE = 0.5  # a piece that rivals the largest may be the right one, or a true second


def pieces(mask: NDArray[np.bool_]) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """A mask's connected pieces, numbered from 1, and the voxels in each. Corners connect."""
    from scipy import ndimage

    numbered, _ = ndimage.label(mask, np.ones((3, 3, 3), bool))
    return numbered, np.bincount(numbered[mask])[1:]


def boxes(labels: NDArray[Any], groups: Sequence[NDArray[np.intp]]) -> list[Box | None]:
    """For each group of label values, the box around its voxels. None where it has none."""
    from scipy import ndimage

    singles = dict(enumerate(ndimage.find_objects(labels), 1))
    found = [[box for value in group if (box := singles.get(int(value)))] for group in groups]
    return [
        tuple(slice(min(s.start for s in axis), max(s.stop for s in axis)) for axis in zip(*parts, strict=True)) or None
        for parts in found
    ]


def drop_strays(labels: NDArray[Any], groups: Sequence[NDArray[np.intp]]) -> None:
    """In place, in (Z, Y, X). A group is the values of one structure and of those nested in it."""
    for group, box in zip(groups, boxes(labels, groups) if groups else (), strict=True):
        if box is None:
            continue
        numbered, sizes = pieces(np.isin(labels[box], group, kind="sort"))
        if len(sizes) > 1:
            labels[box][np.append(False, sizes < _KEPT_SHARE * sizes.max())[numbered]] = 0
