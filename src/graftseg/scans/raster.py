"""What every format's reader returns, before it is taken as a scan or as a mask."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graftseg.scans.geometry import Affine, Geometry
from graftseg.scans.orientation import Orientation

# Rows run to posterior and columns to the left, which is where ITK and 3D Slicer put a picture.
PICTURE_AFFINE = np.array([[0.0, -1, 0, 0], [-1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])


@dataclass(frozen=True, eq=False)
class NativeGrid:
    """The input's own grid: all that a writer needs to put a label map on it.

    `shape` is that of one label map in the input's axis order, and `affine` maps those indices to world
    millimetres. `header` belongs to the format that read it. `is_placed` is false where the input gives no
    position; `second_affine` is a position that it gives, or that ITK gives it, besides the one in use.
    `has_rows` means that I and J are the columns and rows of a picture, as in DICOM, whose `modality` it keeps too.

    Where the input's array is not indexed as its affine is, as in SimpleITK, `array_axes` is the order in which it
    has I, J, K and the frames, and `array_shape` is the shape of one label map in it.
    """

    shape: tuple[int, ...]
    affine: Affine
    orientation: Orientation
    is_2d: bool = False
    header: object = None
    is_placed: bool = True
    second_affine: Affine | None = None
    has_rows: bool = False
    array_axes: tuple[int, ...] = (0, 1, 2, 3)
    array_shape: tuple[int, ...] | None = None
    modality: str | None = None

    @classmethod
    def of_picture(cls, height: int, width: int, header: object = None) -> NativeGrid:
        upright = Orientation((2, 0, 1), (False,) * 3)
        return cls((height, width), PICTURE_AFFINE, upright, is_2d=True, header=header)

    @property
    def spatial_shape(self) -> tuple[int, ...]:
        """(I, J, K), with K = 1 for a flat input."""
        return (*self.shape, 1, 1)[:3]

    @cached_property
    def geometry(self) -> Geometry:
        return self.orientation.geometry(self.spatial_shape, self.affine)


@dataclass(frozen=True, eq=False)
class Raster:
    """A file's `values` (C, Z, Y, X), turned to the inside orientation but in the file's own number type.

    The rest is what only some formats have: `alpha` (Z, Y, X); a `palette` (256, 3) that the values
    index; `is_lossy` compression; and `may_be_time`, where C could count frames as well as channels.
    """

    values: NDArray[Any]
    native: NativeGrid
    alpha: NDArray[Any] | None = None
    palette: NDArray[np.uint8] | None = None
    is_lossy: bool = False
    may_be_time: bool = False

    def intensities(self) -> NDArray[Any]:
        """The (C, Z, Y, X) values that a viewer shows, with grey saved as RGB reduced to one channel."""
        values = self.values if self.palette is None else self.palette.T[:, self.values[0]]
        is_rgb = self.native.is_2d and len(values) == 3
        if is_rgb and np.array_equal(values[0], values[1]) and np.array_equal(values[0], values[2]):
            return values[:1]
        return values
