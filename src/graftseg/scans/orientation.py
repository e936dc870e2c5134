"""Between an input's own axes and the one orientation used inside: Z superior, Y posterior, X left."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graftseg.scans.geometry import Affine, Geometry

INSIDE_DIRECTIONS = np.array([[0.0, 0.0, 1.0], [0.0, -1.0, 0.0], [-1.0, 0.0, 0.0]])
"""One row for each of Z, Y and X: its direction in RAS."""


@dataclass(frozen=True)
class Orientation:
    """For each of Z, Y and X: the input's axis that it is, and whether that runs the other way."""

    axes: tuple[int, ...]
    flips: tuple[bool, ...]

    @classmethod
    def nearest(cls, affine: Affine) -> Orientation:
        """The permutation and flips that bring the axes of `affine` closest to the inside ones."""
        cosines = INSIDE_DIRECTIONS @ (affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0))

        def closeness(axes: tuple[int, ...]) -> tuple[float, ...]:
            turned = cosines[:, axes] * np.where(cosines[:, axes].diagonal() < 0, -1, 1)
            # At 45 degrees the traces tie. The directions settle it, so that storage order never does.
            return tuple(np.round([turned.trace(), *turned.flat], 5))

        axes = max(itertools.permutations(range(3)), key=closeness)
        return cls(axes, tuple(bool(cosines[row, axis] < 0) for row, axis in enumerate(axes)))

    def geometry(self, shape: tuple[int, ...], affine: Affine) -> Geometry:
        """The inside geometry of an input with this `shape` and `affine`."""
        to_input = np.zeros((4, 4))
        to_input[3, 3] = 1
        for column, (axis, flip) in enumerate(zip(self.axes, self.flips, strict=True)):
            to_input[axis, column] = -1 if flip else 1
            to_input[axis, 3] = shape[axis] - 1 if flip else 0
        z, y, x = (shape[axis] for axis in self.axes)
        return Geometry((z, y, x), affine @ to_input)

    def inward(self, values: NDArray[Any]) -> NDArray[Any]:
        """A view of (I, J, K, C) values as (C, Z, Y, X)."""
        return np.flip(values.transpose(3, *self.axes), self._flipped_axes())

    def outward(self, values: NDArray[Any]) -> NDArray[Any]:
        """A view of (C, Z, Y, X) values as (I, J, K, C)."""
        return np.flip(values, self._flipped_axes()).transpose(*(np.argsort(self.axes) + 1), 0)

    def _flipped_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, flip in enumerate(self.flips, start=1) if flip)
