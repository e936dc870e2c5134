"""Named binary masks that may overlap, as 3D Slicer, DICOM SEG and RTSTRUCT hold them.

A file can have a hundred segments, so each mask is made only when it is asked for.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graftseg.scans.scan import Scan

BinaryMask = NDArray[np.bool_]


@dataclass(frozen=True)
class StoredSegment:
    """A segment in a file. `mask_on` returns its (Z, Y, X) mask on the grid of a scan."""

    name: str
    mask_on: Callable[[Scan], BinaryMask]


@dataclass(frozen=True)
class Segment:
    """A segment to be written. `mask` returns its (Z, Y, X) mask, and `colour` is red, green and blue up to 255."""

    name: str
    value: int
    colour: tuple[int, int, int]
    mask: Callable[[], BinaryMask]


def stored_name(name: object, number: object) -> str:
    """Return the name that a file gives a segment, or else a name made from its number."""
    text = " ".join(str(name or "").split())
    return text if text.strip(" _-") else f"Segment_{number}"


def pack(segments: Sequence[Segment], values: Sequence[int]) -> tuple[list[NDArray[Any]], list[int]]:
    """Pack segments into label maps of these `values`. Each goes into the first layer in which it overlaps no other.

    Return the layers, and the index of each segment's layer.
    """
    layers: list[NDArray[Any]] = []
    indices = []
    for segment, value in zip(segments, values, strict=True):
        mask = segment.mask()
        index = next((index for index, layer in enumerate(layers) if not layer[mask].any()), len(layers))
        if index == len(layers):
            layers.append(np.zeros(mask.shape, np.min_scalar_type(max(values))))
        layers[index][mask] = value
        indices.append(index)
    return layers, indices
