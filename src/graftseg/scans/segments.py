"""Named binary masks that may overlap, as 3D Slicer, DICOM SEG and RTSTRUCT hold them.

A file can have a hundred, so each mask is made only when it is asked for.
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
    """A segment in a file. `draw` gives its (Z, Y, X) mask on the grid of a scan."""

    name: str
    draw: Callable[[Scan], BinaryMask]


@dataclass(frozen=True)
class Segment:
    """A segment to be written. `mask` gives its (Z, Y, X) mask, and `colour` is red, green and blue up to 255."""

    name: str
    value: int
    colour: tuple[int, int, int]
    mask: Callable[[], BinaryMask]


def stored_name(name: object, number: object) -> str:
    """The name that a file gives a segment, or else one made of its number."""
    text = " ".join(str(name or "").split())
    return text if text.strip(" _-") else f"Segment_{number}"


def pack(segments: Sequence[Segment], values: Sequence[int]) -> tuple[list[NDArray[Any]], list[int]]:
    """Label maps of these `values`, and which of them holds each segment: the first in which it overlaps none."""
    layers: list[NDArray[Any]] = []
    places = []
    for segment, value in zip(segments, values, strict=True):
        mask = segment.mask()
        place = next((place for place, layer in enumerate(layers) if not layer[mask].any()), len(layers))
        if place == len(layers):
            layers.append(np.zeros(mask.shape, np.min_scalar_type(max(values))))
        layers[place][mask] = value
        places.append(place)
    return layers, places
