"""Convert between an input's own axes and the canonical orientation: Z superior, Y posterior, X left."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graftseg.scans.geometry import Affine, Geometry

CANONICAL_DIRECTIONS = np.array([[0.0, 0.0, 1.0], [0.0, -1.0, 0.0], [-1.0, 0.0, 0.0]])
"""The rows are the directions of Z, Y and X in RAS."""


@dataclass(frozen=True)
class Orientation:
    """For each of Z, Y and X, `axes` gives the input's corresponding axis, and `flips` whether that is reversed."""

    axes: tuple[int, ...]
    flips: tuple[bool, ...]

    @classmethod
    def nearest(cls, affine: Affine) -> Orientation:
        """Return the permutation and flips that bring the axes of `affine` closest to the canonical ones."""
        cosines = CANONICAL_DIRECTIONS @ (affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0))

        def closeness(axes: tuple[int, ...]) -> tuple[float, ...]:
            turned = cosines[:, axes] * np.where(cosines[:, axes].diagonal() < 0, -1, 1)
            # At 45 degrees the traces tie. The directions break the tie, so that the storage order never does.
            return tuple(np.round([turned.trace(), *turned.flat], 5))

        axes = max(itertools.permutations(range(3)), key=closeness)
        return cls(axes, tuple(bool(cosines[row, axis] < 0) for row, axis in enumerate(axes)))

    def geometry(self, shape: tuple[int, ...], affine: Affine) -> Geometry:
        """Return the canonical geometry of an input with this `shape` and `affine`."""
        to_input = np.zeros((4, 4))
        to_input[3, 3] = 1
        for column, (axis, flip) in enumerate(zip(self.axes, self.flips, strict=True)):
            to_input[axis, column] = -1 if flip else 1
            to_input[axis, 3] = shape[axis] - 1 if flip else 0
        z, y, x = (shape[axis] for axis in self.axes)
        return Geometry((z, y, x), affine @ to_input)

    def to_canonical(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return (I, J, K, C) values as (C, Z, Y, X), without copying them."""
        return np.flip(values.transpose(3, *self.axes), self._flipped_axes())

    def from_canonical(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return (C, Z, Y, X) values as (I, J, K, C), without copying them."""
        return np.flip(values, self._flipped_axes()).transpose(*(np.argsort(self.axes) + 1), 0)

    def _flipped_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, flip in enumerate(self.flips, start=1) if flip)
