"""The position of a voxel grid in the world. World coordinates are NIfTI's: RAS, in millimetres."""

import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Affine = NDArray[np.float64]

LPS_TO_RAS: Affine = np.diag([-1.0, -1.0, 1.0, 1.0])
"""This matrix converts between the world coordinates of DICOM and ITK and ours, in either direction."""

SAME_GRID_VOXELS = 0.05
"""Two grids count as one if their corners are nearer than this, since headers keep only float32."""

MIN_AXIS_INDEPENDENCE = 1e-3
"""A grid's unit axes must span at least this volume. Axes at right angles span 1."""


def is_usable(affine: Affine) -> bool:
    """Return whether a matrix is 4 x 4 and maps indices to three independent directions."""
    if affine.shape != (4, 4) or not np.isfinite(affine).all():
        return False
    lengths = np.linalg.norm(affine[:3, :3], axis=0)
    return bool(lengths.all() and abs(np.linalg.det(affine[:3, :3] / lengths)) > MIN_AXIS_INDEPENDENCE)


def without_shear(affine: Affine) -> Affine:
    """Return the affine with the same first slice and spacings but orthogonal axes, as ITK reads a tilted series."""
    directions, triangle = np.linalg.qr(affine[:3, :3])
    upright = affine.copy()
    upright[:3, :3] = directions * np.sign(triangle.diagonal()) * np.linalg.norm(affine[:3, :3], axis=0)
    return upright


@dataclass(frozen=True, eq=False)
class Geometry:
    """A grid's `shape` (Z, Y, X), and the 4 x 4 `affine` from index (z, y, x) to world millimetres."""

    shape: tuple[int, int, int]
    affine: Affine

    @property
    def spacing_mm(self) -> tuple[float, float, float]:
        """The distance between neighbouring voxels along Z, Y and X."""
        z, y, x = np.linalg.norm(self.affine[:3, :3], axis=0).tolist()
        return z, y, x

    @property
    def voxel_ml(self) -> float:
        """The volume of one voxel. On a sheared grid it is less than the product of the spacings."""
        return float(abs(np.linalg.det(self.affine[:3, :3]))) / 1000

    @property
    def centre_mm(self) -> NDArray[np.float64]:
        return np.asarray(self.affine @ [*((n - 1) / 2 for n in self.shape), 1])[:3]

    def index_map(self, other: Geometry) -> Affine:
        """Return the 4 x 4 matrix that maps this grid's indices to those of `other`."""
        return np.asarray(np.linalg.inv(other.affine) @ self.affine)

    def matches(self, other: Geometry, tolerance_voxels: float = SAME_GRID_VOXELS) -> bool:
        """Return whether `other` has the same shape, and its corners lie within `tolerance_voxels` of this grid's."""
        if self.shape != other.shape:
            return False
        if np.array_equal(self.affine, other.affine):
            return True
        corners = np.array(list(itertools.product(*((0, n - 1) for n in self.shape), (1,)))).T
        return bool(np.abs(self.index_map(other) @ corners - corners).max() < tolerance_voxels)

    def __str__(self) -> str:
        size = " x ".join(map(str, self.shape[::-1]))
        spacing = " x ".join(f"{step:.4g}" for step in self.spacing_mm[::-1])
        centre = ", ".join(f"{round(mm, 2) + 0.0:g}" for mm in self.centre_mm)
        return f"{size} voxels of {spacing} mm centred at ({centre})"
