"""Telling a cavity in its wall from a lesion in its organ. The labels of both can leave a hole for the inner one.

A cavity is anatomy: always there, of regular size, and in the same place within its wall. A lesion is not.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_PLACE_SCATTER = 0.06  # of the outer structure's extent, in three cases of four
_WIDTH_SCATTER = 0.3  # of its natural log. A ventricle's is about 0.15, and a liver tumour's 0.75
_CASES_FOR_A_PLACE = 5


@dataclass(frozen=True)
class Position:
    """One structure within another in one case, in shares of the outer one's extent.

    `offset` (Z, Y, X) is from the centre of the outer one's box to that of the inner one's, and `width` is the inner
    one's extent, as the median over the axes. `voxel` is a voxel's size, to which the offset is uncertain.
    """

    offset: NDArray[np.float64]
    width: float
    voxel: NDArray[np.float64]

    @classmethod
    def of(cls, inner: NDArray[np.float64], outer: NDArray[np.float64]) -> Position:
        """From the start and stop (2, 3) of both boxes."""
        extent = outer[1] - outer[0]
        width = float(np.median((inner[1] - inner[0]) / extent))
        return cls((inner.mean(0) - outer.mean(0)) / extent, width, 1 / extent)


def lies_as_a_cavity(positions: Sequence[Position], least_width: float) -> bool:
    """Whether a structure is wide, of regular width, and in one place. In a few cases, that must be the centre."""
    if not positions:
        return False
    offsets = np.array([position.offset for position in positions])
    usual = np.median(offsets, 0) if len(positions) >= _CASES_FOR_A_PLACE else 0
    scatter = np.quantile((np.abs(offsets - usual) - [position.voxel for position in positions]).max(1), 0.75)
    widths = [position.width for position in positions]
    return bool(
        scatter <= _PLACE_SCATTER and np.log(widths).std() <= _WIDTH_SCATTER and np.median(widths) >= least_width
    )
