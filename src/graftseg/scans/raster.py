"""The values and grid that every format's reader returns, before they are interpreted as a scan or as a mask."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graftseg.scans.geometry import Affine, Geometry
from graftseg.scans.orientation import Orientation

# Rows run to posterior and columns to the left, which is how ITK and 3D Slicer position a 2D image.
AFFINE_2D = np.array([[0.0, -1, 0, 0], [-1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])


@dataclass(frozen=True, eq=False)
class NativeGrid:
    """The input's own grid, with all that a writer needs to put a label map on it.

    `shape` is that of one label map in the input's axis order, and `affine` maps those indices to world millimetres.
    `header` belongs to the format that read the input. `has_position` is false if the input gives no position.
    `second_affine` is another position that the input or ITK gives, besides the one in use. `has_rows` means that I and
    J are the columns and rows of an image, as in DICOM. `modality` is DICOM's code.

    If the input's array is not indexed as its affine is, as in SimpleITK, `array_axes` is the order in which the array
    has I, J, K and the frames, and `array_shape` is the shape of one label map in it.
    """

    shape: tuple[int, ...]
    affine: Affine
    is_2d: bool = False
    header: object = None
    has_position: bool = True
    second_affine: Affine | None = None
    has_rows: bool = False
    array_axes: tuple[int, ...] = (0, 1, 2, 3)
    array_shape: tuple[int, ...] | None = None
    modality: str | None = None

    @classmethod
    def of_2d_image(cls, height: int, width: int, header: object = None) -> NativeGrid:
        return cls((height, width), AFFINE_2D, is_2d=True, header=header)

    @property
    def spatial_shape(self) -> tuple[int, ...]:
        """The shape (I, J, K), with K = 1 for a flat input."""
        return (*self.shape, 1, 1)[:3]

    @cached_property
    def orientation(self) -> Orientation:
        return Orientation((2, 0, 1), (False,) * 3) if self.is_2d else Orientation.nearest(self.affine)

    @cached_property
    def geometry(self) -> Geometry:
        return self.orientation.geometry(self.spatial_shape, self.affine)


@dataclass(frozen=True, eq=False)
class Raster:
    """A file's `values` (C, Z, Y, X), in the canonical orientation but in the file's own data type.

    Only some formats have the other fields. `alpha` is (Z, Y, X), and `palette` is a (256, 3) table that the values
    index. `is_lossy` marks lossy compression. `may_be_time` means that C could count frames as well as channels.
    """

    values: NDArray[Any]
    native: NativeGrid
    alpha: NDArray[Any] | None = None
    palette: NDArray[np.uint8] | None = None
    is_lossy: bool = False
    may_be_time: bool = False

    @classmethod
    def of_volume(cls, values: NDArray[Any], native: NativeGrid) -> Raster:
        """Make a raster of (I, J, K, C) values in the input's own axis order."""
        return cls(native.orientation.to_canonical(values), native, may_be_time=values.shape[3] > 1)

    def intensities(self) -> NDArray[Any]:
        """Return the (C, Z, Y, X) values that a viewer shows. Grey that was saved as RGB is reduced to one channel."""
        values = self.values if self.palette is None else self.palette.T[:, self.values[0]]
        is_rgb = self.native.is_2d and len(values) == 3
        if is_rgb and np.array_equal(values[0], values[1]) and np.array_equal(values[0], values[2]):
            return values[:1]
        return values
