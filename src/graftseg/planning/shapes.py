"""What labels show of each structure: its size, thickness and place, its pieces, and what surrounds it."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graftseg.labels.boxes import Box, box_around, boxes
from graftseg.labels.components import connected_components
from graftseg.labels.hierarchy import INSIDE, OUTER_SIZE, ancestors
from graftseg.planning.cavities import Position, lies_as_a_cavity
from graftseg.scans import Geometry
from graftseg.store.priors import ORGAN_SCATTER, USUALLY_PRESENT
from graftseg.transforms.label_codes import EncodedLabels

SPECK = 0.1
"""A piece smaller than this share of a structure's largest is not counted."""

_ENCLOSED = 0.7
_CAVITY_WIDTH = 0.4  # a label map has to leave a hole for whatever lies inside, so a narrow hole says nothing
_ONE_PIECE = 0.95
_LOOSE_VOXELS = 2
_OVERLAP = 0.05  # less is two masks' disagreement about their border
_CASES_FOR_AN_ORGAN = 8
_CASES_FOR_A_LESION = 50


@dataclass(frozen=True)
class Shape:
    """One structure in one case. Arrays of three are along Z, Y and X, in voxels.

    `corners` (2, 3) are its box's start and stop, and `main_corners` its largest piece's. `faces` counts its
    surface by direction, and `centre` runs from -1 to 1 across the scan. For each structure, `enclosure` has the
    share of this one's surface that lies against it, and `overlap` the share of its voxels that lie within it.
    """

    voxels: int
    corners: NDArray[np.float64]
    main_corners: NDArray[np.float64]
    centre: NDArray[np.float64]
    faces: NDArray[np.float64]
    largest_share: float
    components: int
    enclosure: NDArray[np.float64]
    overlap: NDArray[np.float64]

    @property
    def extent(self) -> NDArray[np.float64]:
        return np.diff(self.corners, axis=0).ravel()

    def thickness(self, spacing: Sequence[float] | NDArray[np.float64], axis: int) -> float:
        """Within the slices across `axis`: twice the area over the perimeter."""
        # Counting faces overstates a smooth outline by 4 / pi.
        return float(2 * self.voxels / max(in_plane(self.faces / spacing, axis).sum() * math.pi / 4, 1e-9))

    @property
    def is_whole(self) -> bool:
        return bool(self.largest_share >= _ONE_PIECE)


@dataclass(frozen=True)
class Measured:
    """One case's structures. `drawn` is as in `Labels`."""

    geometry: Geometry
    shapes: Sequence[Shape | None]
    annotated: tuple[bool, ...]

    @property
    def corners(self) -> NDArray[np.float64]:
        """The start and stop of the box around all its structures."""
        each = np.array([shape.corners for shape in self.shapes if shape])
        return np.stack([each[:, 0].min(0), each[:, 1].max(0)])

    @property
    def span(self) -> NDArray[np.float64]:
        return np.diff(self.corners, axis=0).ravel()

    def side(self, axis: int) -> float:
        """The side of a square with a slice's area: in millimetres or, for a picture, in its pixels."""
        return math.sqrt(in_plane(np.multiply(self.geometry.shape, self.geometry.spacing_mm), axis).prod())


def in_plane(values: Sequence[float] | NDArray[np.float64], axis: int) -> NDArray[np.float64]:
    return np.delete(np.array(values, float), axis)


def annotated_shapes(cases: Sequence[Measured], index: int) -> list[Shape | None]:
    """One structure, in the cases that were labelled for it: elsewhere it is unknown, not absent."""
    return [case.shapes[index] for case in cases if case.annotated[index]]


def measure(encoded: EncodedLabels, spacing_mm: Sequence[float]) -> list[Shape | None]:
    """Each structure's shape, or None where the case lacks it."""
    shapes: list[Shape | None] = []
    for inside, box in zip(encoded.table.T, boxes(encoded.codes, encoded.groups), strict=True):
        if box is None:
            shapes.append(None)
            continue
        wider = tuple(slice(max(side.start - 1, 0), side.stop + 1) for side in box)
        codes = encoded.codes[wider]
        mask = inside[codes]
        beyond = np.zeros((3, len(encoded.table)))
        for axis in range(3):
            moved, held = np.moveaxis(codes, axis, 0), np.moveaxis(mask, axis, 0)
            outside = np.append(moved[1:][held[:-1] > held[1:]], moved[:-1][held[1:] > held[:-1]])
            beyond[axis] = np.bincount(outside, minlength=len(encoded.table))
        area = (beyond / np.array(spacing_mm)[:, None]).sum(0)
        numbered, sizes = connected_components(mask)
        shapes.append(
            Shape(
                voxels=int(sizes.sum()),
                corners=_corners(box),
                main_corners=main_corners(numbered, sizes) + _corners(wider)[0],
                centre=_corners(box).sum(0) / encoded.codes.shape - 1,
                faces=beyond.sum(1),
                largest_share=sizes.max() / sizes.sum(),
                components=int((sizes >= SPECK * sizes.max()).sum()),
                enclosure=area @ encoded.table / max(area.sum(), 1e-9),
                overlap=np.bincount(codes[mask], minlength=len(encoded.table)) @ encoded.table / sizes.sum(),
            )
        )
    return shapes


def main_corners(numbered: NDArray[Any], sizes: NDArray[np.intp]) -> NDArray[np.float64]:
    """The start and stop (2, 3) of the box around the largest of a mask's `pieces`."""
    box = box_around(numbered == sizes.argmax() + 1)
    assert box
    return _corners(box)


def _corners(box: Box) -> NDArray[np.float64]:
    return np.array([(side.start, side.stop) for side in box], float).T


def is_organ(shapes: Sequence[Shape | None]) -> bool:
    """Whether enough cases show a structure to be nearly always there, and of much the same size."""
    sizes = [shape.voxels for shape in shapes if shape]
    return len(sizes) >= _CASES_FOR_AN_ORGAN and is_expected(shapes) and bool(np.log(sizes).std() < ORGAN_SCATTER)


def is_expected(shapes: Sequence[Shape | None]) -> bool:
    """Whether a structure is nearly always there."""
    return sum(shape is not None for shape in shapes) >= USUALLY_PRESENT * len(shapes)


def is_single_component(shapes: Sequence[Shape | None]) -> bool:
    """Whether a structure is in one piece in all but one case in fifty. Lesions that scatter never are.

    A few cases can show that of an organ. Anything else could be a lesion that happened to come singly, and
    needs many.
    """
    seen = [shape for shape in shapes if shape]
    whole = sum(shape.is_whole for shape in seen)
    return (is_organ(shapes) or len(seen) >= _CASES_FOR_A_LESION) and whole >= 0.98 * len(seen)


def is_mostly_whole(shapes: Sequence[Shape | None]) -> bool:
    """Whether most cases have the structure, in one piece."""
    return sum(shape.is_whole for shape in shapes if shape) > len(shapes) / 2


def keeps_together(cases: Sequence[Measured], outer: int, nested: Iterable[int]) -> bool:
    """Whether what is nested in a structure never lies apart from its main piece, where clean-up would take it.

    A lesion that is attached can stand out by its own size at most.
    """
    for case, index in itertools.product(cases, nested):
        if case.annotated[outer] and (inner := case.shapes[index]):
            if not (organ := case.shapes[outer]):
                return False
            beyond = np.maximum(organ.main_corners[0] - inner.corners[0], inner.corners[1] - organ.main_corners[1])
            if (beyond > np.diff(inner.main_corners, axis=0)[0] + _LOOSE_VOXELS).any():
                return False
    return True


def enclosing(cases: Sequence[Sequence[Shape | None]], inner: int) -> int | None:
    """The smallest structure that holds this one: by overlapping it whole, or by surrounding it.

    A wall surrounds its cavity and does not hold it, unless its own labels include the cavity.
    """
    seen = [(shape, case) for case in cases if (shape := case[inner])]
    if not seen:
        return None
    enclosure = np.mean([shape.enclosure[: len(case)] for shape, case in seen], 0)
    overlapped = np.mean([shape.overlap[: len(case)] == 1 for shape, case in seen], 0)
    sizes = np.median([[(s.voxels if s else 0) / shape.voxels for s in case] for shape, case in seen], 0)
    surrounds = (enclosure >= _ENCLOSED) & (sizes >= OUTER_SIZE)
    for outer in np.flatnonzero(surrounds).tolist():
        surrounds[outer] = not _is_cavity([(case[inner], wall) for case in cases if (wall := case[outer])], outer)
    holds = surrounds | ((overlapped >= _ENCLOSED) & (sizes > 1))
    return int(np.where(holds, sizes, np.inf).argmin()) if holds.any() else None


def _is_cavity(pairs: Sequence[tuple[Shape | None, Shape]], outer: int) -> bool:
    """`pairs` has the inner and the outer structure in each case that has the outer one, whose index is `outer`."""
    positions = [
        Position.of(own.main_corners, wall.main_corners) for own, wall in pairs if own and own.overlap[outer] < INSIDE
    ]
    is_left_out = 2 * len(positions) > len(pairs)
    return is_left_out and is_expected([own for own, _ in pairs]) and lies_as_a_cavity(positions, _CAVITY_WIDTH)


def overlapping(cases: Sequence[Measured], names: Sequence[str], parents: Mapping[str, str]) -> set[str]:
    """The structures that share voxels with one that is neither around them nor inside them."""
    found = set()
    for index, name in enumerate(names):
        shares = [shape.overlap[: len(names)] for case in cases if (shape := case.shapes[index])]
        for other in itertools.compress(names, np.mean(shares, 0) > _OVERLAP if shares else ()):
            if other not in (name, *ancestors(name, parents)) and name not in ancestors(other, parents):
                found |= {name, other}
    return found
