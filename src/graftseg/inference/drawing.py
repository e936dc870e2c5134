"""What networks draw on one scan, with overlaps kept."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graftseg.inference.nesting import within

LabelMap = NDArray[np.unsignedinteger[Any]]


@dataclass(frozen=True)
class Drawing:
    """`indices` (Z, Y, X) are 0, or 1 + a place in `names`.

    A map has one structure to a voxel, so those that overlap others have their whole masks in `layers` too.
    """

    names: Sequence[str]
    indices: LabelMap
    layers: Mapping[str, NDArray[np.bool_]] = field(default_factory=dict)

    def mask(self, name: str, parents: Mapping[str, str]) -> NDArray[np.bool_]:
        """One structure, with whatever is nested in it."""
        inside = np.flatnonzero(within(name, self.names, parents))
        mask = np.isin(self.indices, inside + 1, kind="sort")
        for place in inside.tolist():
            if self.names[place] in self.layers:
                mask |= self.layers[self.names[place]]
        return mask


@dataclass(frozen=True)
class OwnMasks:
    """Structures as their own experts drew them, before joining gave each voxel to one.

    `drawings` has, for each structure, the drawing that holds it in every frame.
    """

    drawings: Mapping[str, Sequence[Drawing]]
    parents: Mapping[str, str]

    def mask(self, name: str) -> NDArray[np.bool_]:
        """(Z, Y, X) or, for a series, (T, Z, Y, X). It includes whatever is nested in the structure."""
        inside = itertools.compress(self.drawings, within(name, self.drawings, self.parents))
        masks = (np.stack([frame.mask(each, self.parents) for frame in self.drawings[each]]) for each in inside)
        frames = functools.reduce(np.logical_or, masks)
        return frames if len(frames) > 1 else frames.squeeze(0)
