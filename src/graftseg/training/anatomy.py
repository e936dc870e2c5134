"""What labels show of each structure: its size, thickness and place, its pieces, and what surrounds it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graftseg.datasets import Labels, Structure, distinct
from graftseg.inference.cleanup import boxes, pieces

OUTER_SIZE = 2.0
"""A structure holds another only if it is this many times larger: a wall does not hold its cavity."""

_ENCLOSED = 0.7
_ONE_PIECE = 0.95
_CASES_FOR_AN_ORGAN = 8
_CASES_FOR_A_LESION = 50


@dataclass(frozen=True)
class Coded:
    """Labels as small `codes` (Z, Y, X). Row c of `table` (codes, structures) has what code c belongs to.

    Code 0 is background, and the last code marks unknown voxels.
    """

    codes: NDArray[np.unsignedinteger[Any]]
    table: NDArray[np.bool_]

    @classmethod
    def of(cls, labels: Labels, structures: Sequence[Structure]) -> "Coded":
        values = sorted({0, *distinct(labels.values)})
        lookup = np.zeros(values[-1] + 1, np.min_scalar_type(len(values)))
        lookup[values] = np.arange(len(values))
        codes = lookup[labels.values]
        if labels.ignored is not None:
            codes[labels.ignored] = len(values)
        return cls(codes, np.array([[value in s.members for s in structures] for value in (*values, -1)]))

    @property
    def groups(self) -> list[NDArray[np.intp]]:
        """Each structure's codes."""
        return [np.flatnonzero(column) for column in self.table.T]


@dataclass(frozen=True)
class Shape:
    """One structure in one case. Arrays of three are along Z, Y and X, in voxels.

    `faces` counts its surface by direction, and `centre` runs from -1 to 1 across the scan. `enclosure` has,
    for each structure, the share of this one's surface that lies against it, and `overlapped` whether it
    covers this one whole, as nnU-Net's regions do.
    """

    voxels: int
    extent: NDArray[np.float64]
    centre: NDArray[np.float64]
    faces: NDArray[np.float64]
    largest_share: float
    enclosure: NDArray[np.float64]
    overlapped: NDArray[np.bool_]

    @property
    def is_whole(self) -> bool:
        return bool(self.largest_share >= _ONE_PIECE)


def measure(coded: Coded, spacing_mm: Sequence[float]) -> list[Shape | None]:
    """Each structure's shape, or None where the case lacks it."""
    shapes: list[Shape | None] = []
    for inside, box in zip(coded.table.T, boxes(coded.codes, coded.groups), strict=True):
        if box is None:
            shapes.append(None)
            continue
        codes = coded.codes[tuple(slice(max(side.start - 1, 0), side.stop + 1) for side in box)]
        mask = inside[codes]
        beyond = np.zeros((3, len(coded.table)))
        for axis in range(3):
            moved, held = np.moveaxis(codes, axis, 0), np.moveaxis(mask, axis, 0)
            outside = np.append(moved[1:][held[:-1] > held[1:]], moved[:-1][held[1:] > held[:-1]])
            beyond[axis] = np.bincount(outside, minlength=len(coded.table))
        area = (beyond / np.array(spacing_mm)[:, None]).sum(0)
        sizes = pieces(mask)[1]
        starts, stops = np.array([(side.start, side.stop) for side in box], float).T
        shapes.append(
            Shape(
                voxels=int(sizes.sum()),
                extent=stops - starts,
                centre=(starts + stops) / coded.codes.shape - 1,
                faces=beyond.sum(1),
                largest_share=sizes.max() / sizes.sum(),
                enclosure=area @ coded.table / max(area.sum(), 1e-9),
                overlapped=coded.table[inside].all(0),
            )
        )
    return shapes


def is_single_piece(shapes: Sequence[Shape | None]) -> bool:
    """Whether a structure is in one piece in all but one case in fifty. Lesions that scatter never are.

    A few cases can show that of an organ, which is always there and of much the same size. Anything else could
    be a lesion that happened to come singly, and needs many.
    """
    seen = [shape for shape in shapes if shape]
    if len(seen) < _CASES_FOR_AN_ORGAN:
        return False
    is_organ = len(seen) >= 0.8 * len(shapes) and np.log([shape.voxels for shape in seen]).std() < 0.9
    whole = sum(shape.is_whole for shape in seen)
    return bool(is_organ or len(seen) >= _CASES_FOR_A_LESION) and whole >= 0.98 * len(seen)


def enclosing(cases: Sequence[Sequence[Shape | None]], inner: int) -> int | None:
    """The smallest structure that holds this one: by overlapping it whole, or by surrounding it."""
    seen = [(shape, case) for case in cases if (shape := case[inner])]
    if not seen:
        return None
    enclosure = np.mean([shape.enclosure for shape, _ in seen], 0)
    overlapped = np.mean([shape.overlapped for shape, _ in seen], 0)
    sizes = np.median([[(s.voxels if s else 0) / shape.voxels for s in case] for shape, case in seen], 0)
    holds = ((enclosure >= _ENCLOSED) & (sizes >= OUTER_SIZE)) | ((overlapped >= _ENCLOSED) & (sizes > 1))
    return int(np.where(holds, sizes, np.inf).argmin()) if holds.any() else None
