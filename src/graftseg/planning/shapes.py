"""Measuring labelled structures: their size, thickness, position, connected components and neighbours."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from graftseg.config.planning import PlanningSettings
from graftseg.labels.boxes import Box, box_around, boxes
from graftseg.labels.components import connected_components
from graftseg.scans import Geometry
from graftseg.store.priors import ORGAN_SCATTER, USUALLY_PRESENT
from graftseg.transforms.label_codes import EncodedLabels

MIN_COMPONENT_SHARE = 0.1
"""A prior's count of connected components leaves out those smaller than this share of the largest."""


@dataclass(frozen=True)
class Shape:
    """The measurements of one structure in one case. Arrays of three are along Z, Y and X, in voxels.

    `corners` (2, 3) are the start and stop of its bounding box, and `main_corners` those of its largest component's.
    `centre` runs from -1 to 1 across the scan, and `faces` counts the voxel faces of its surface along each axis.
    For each structure, `enclosure` has the share of this one's surface that touches it, and `overlap` the share of
    this one's voxels that lie within it.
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
        return np.ptp(self.corners, 0)

    def thickness(self, spacing: Sequence[float] | NDArray[np.float64], axis: int) -> float:
        """Return the thickness within the slices across `axis`, as twice the area over the perimeter."""
        # Counting faces overstates a smooth outline by 4 / pi.
        return float(2 * self.voxels / max(in_plane(self.faces / spacing, axis).sum() * math.pi / 4, 1e-9))


@dataclass(frozen=True)
class Measured:
    """The shapes of one case's structures, with None for an absent one. `annotated` is as in `Labels`."""

    geometry: Geometry
    shapes: Sequence[Shape | None]
    annotated: tuple[bool, ...]

    @cached_property
    def corners(self) -> NDArray[np.float64]:
        """The start and stop (2, 3) of the bounding box around all of the case's structures."""
        each = np.array([shape.corners for shape in self.shapes if shape])
        return np.stack([each[:, 0].min(0), each[:, 1].max(0)])

    @property
    def span(self) -> NDArray[np.float64]:
        """The size of that bounding box, in voxels."""
        return np.ptp(self.corners, 0)

    @property
    def extent_mm(self) -> NDArray[np.float64]:
        """The size of the whole scan. That of a 2D image is in its pixels."""
        return np.multiply(self.geometry.shape, self.geometry.spacing_mm)

    def side(self, axis: int) -> float:
        """Return the side of a square that has the area of a slice across `axis`."""
        return math.sqrt(in_plane(self.extent_mm, axis).prod())


def in_plane(values: ArrayLike, axis: int) -> NDArray[np.float64]:
    """Return those two of three values that lie within a slice across `axis`."""
    return np.delete(np.array(values, float), axis)


def measure(labels: EncodedLabels, spacing_mm: Sequence[float]) -> list[Shape | None]:
    """Return each structure's shape, or None if the case lacks it."""
    each = zip(labels.table.T, boxes(labels.codes, labels.groups), strict=True)
    return [_shape(labels, has_code, box, spacing_mm) if box else None for has_code, box in each]


def _shape(labels: EncodedLabels, has_code: NDArray[np.bool_], box: Box, spacing_mm: Sequence[float]) -> Shape:
    padded = tuple(slice(max(side.start - 1, 0), side.stop + 1) for side in box)
    codes, table, corners = labels.codes[padded], labels.table, _corners(box)
    mask = has_code[codes]
    faces = np.zeros((3, len(table)))  # by their axis, and by the code of the voxel beyond them
    for axis in range(3):
        moved, inside = np.moveaxis(codes, axis, 0), np.moveaxis(mask, axis, 0)
        beyond = np.append(moved[1:][inside[:-1] > inside[1:]], moved[:-1][inside[1:] > inside[:-1]])
        faces[axis] = np.bincount(beyond, minlength=len(table))
    areas = (faces / np.array(spacing_mm)[:, None]).sum(0)
    numbered, sizes = connected_components(mask)
    return Shape(
        voxels=int(sizes.sum()),
        corners=corners,
        main_corners=corners if len(sizes) == 1 else main_corners(numbered, sizes) + _corners(padded)[0],
        centre=corners.sum(0) / labels.codes.shape - 1,
        faces=faces.sum(1),
        largest_share=sizes.max() / sizes.sum(),
        components=int((sizes >= MIN_COMPONENT_SHARE * sizes.max()).sum()),
        enclosure=areas @ table / max(areas.sum(), 1e-9),
        overlap=np.bincount(codes[mask], minlength=len(table)) @ table / sizes.sum(),
    )


def main_corners(numbered: NDArray[Any], sizes: NDArray[np.intp]) -> NDArray[np.float64]:
    """Return the start and stop (2, 3) of the bounding box around the largest of some `connected_components`."""
    box = box_around(numbered == sizes.argmax() + 1)
    assert box
    return _corners(box)


def _corners(box: Box) -> NDArray[np.float64]:
    return np.array([(side.start, side.stop) for side in box], float).T


def annotated_shapes(cases: Sequence[Measured], index: int) -> list[Shape | None]:
    """Return one structure's shapes in the cases that were annotated for it. Elsewhere it is unknown, not absent."""
    return [case.shapes[index] for case in cases if case.annotated[index]]


def is_expected(shapes: Sequence[Shape | None]) -> bool:
    """Return whether a structure is nearly always present."""
    return sum(map(bool, shapes)) >= USUALLY_PRESENT * len(shapes)


def is_organ(shapes: Sequence[Shape | None], settings: PlanningSettings) -> bool:
    """Return whether enough cases show that a structure is nearly always present, and of much the same size."""
    sizes = [shape.voxels for shape in shapes if shape]
    has_enough = len(sizes) >= settings.structures.organ_cases
    return has_enough and is_expected(shapes) and bool(np.log(sizes).std() < ORGAN_SCATTER)


def is_single_component(shapes: Sequence[Shape | None], settings: PlanningSettings) -> bool:
    """Return whether a structure is connected in nearly every case that has it.

    A few cases can show that of an organ. Any other structure needs many, since it could be a lesion of which these
    cases happened to have only one.
    """
    rules, present = settings.structures, sum(map(bool, shapes))
    has_enough = is_organ(shapes, settings) or present >= rules.lesion_cases
    return has_enough and _connected_cases(shapes, settings) >= rules.connected_cases * present


def is_mostly_connected(shapes: Sequence[Shape | None], settings: PlanningSettings) -> bool:
    """Return whether most cases have the structure as one connected component."""
    return _connected_cases(shapes, settings) > len(shapes) / 2


def _connected_cases(shapes: Sequence[Shape | None], settings: PlanningSettings) -> int:
    return sum(1 for shape in shapes if shape and shape.largest_share >= settings.structures.connected_share)


def keeps_together(cases: Sequence[Measured], outer: int, nested: Iterable[int], settings: PlanningSettings) -> bool:
    """Return whether the `nested` structures always lie at the largest component of `outer`.

    If they do not, cleaning up `outer` would remove them. An attached lesion extends beyond it by its own size at most.
    """
    for case, index in itertools.product(cases, nested):
        if case.annotated[outer] and (inner := case.shapes[index]):
            if not (organ := case.shapes[outer]):
                return False
            beyond = np.maximum(organ.main_corners[0] - inner.corners[0], inner.corners[1] - organ.main_corners[1])
            if (beyond > np.ptp(inner.main_corners, 0) + settings.structures.attached_voxels).any():
                return False
    return True
