"""Telling a cavity in its wall from a lesion in its organ. In both, the outer label can have a hole for the inner.

A cavity is anatomy: it is always present, has a regular size, and has the same position within its wall. A lesion
has none of these.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from graftseg.config.planning import NestingRules


@dataclass(frozen=True)
class Position:
    """The position of one structure within another in one case, in shares of the outer one's extent.

    `offset` (Z, Y, X) leads from the centre of the outer bounding box to that of the inner one. `width` is the inner
    one's extent, as the median over the axes. `voxel` is a voxel's size, which is the uncertainty of the offset.
    """

    offset: NDArray[np.float64]
    width: float
    voxel: NDArray[np.float64]

    @classmethod
    def of(cls, inner: NDArray[np.float64], outer: NDArray[np.float64]) -> Position:
        """Compute the position from the start and stop (2, 3) of both bounding boxes."""
        extent = outer[1] - outer[0]
        width = float(np.median((inner[1] - inner[0]) / extent))
        return cls((inner.mean(0) - outer.mean(0)) / extent, width, 1 / extent)


def is_cavity(positions: Sequence[Position], cases: int, least_width: float, rules: NestingRules) -> bool:
    """Return whether a structure lies in a hole in most of the `cases`, and is wide, regular and in one position.

    `positions` are from the cases in which it lies in a hole of the outer structure.
    """
    if 2 * len(positions) <= cases:
        return False
    offsets = np.array([position.offset for position in positions])
    usual = np.median(offsets, 0) if len(positions) >= rules.cavity_cases else 0
    scatter = np.quantile((np.abs(offsets - usual) - [position.voxel for position in positions]).max(1), 0.75)
    widths = [position.width for position in positions]
    is_regular = scatter <= rules.cavity_position_scatter and np.log(widths).std() <= rules.cavity_width_scatter
    return bool(is_regular and np.median(widths) >= least_width)
