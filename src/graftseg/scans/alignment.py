"""Putting a mask on the grid of its scan, in world space."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from graftseg.errors import DataError
from graftseg.scans.geometry import Geometry
from graftseg.scans.raster import NativeGrid
from graftseg.scans.scan import Scan


def align(values: NDArray[Any], grid: NativeGrid, scan: Scan, path: object) -> NDArray[Any]:
    """The (Z, Y, X) `values` of the mask at `path`, moved from `grid` to the scan's by nearest neighbour.

    Voxels that the mask does not cover are 0.
    """
    geometry = grid.geometry
    if geometry.matches(scan.geometry):
        return np.ascontiguousarray(values)
    if grid.is_picture and scan.native.has_rows and scan.native.spatial_shape == (*grid.shape[::-1], 1):
        # A single slice, whose mask was saved with the rows and columns of its file.
        return np.ascontiguousarray(scan.native.orientation.inward(values.T[..., None])[0])
    if grid.is_picture != scan.is_picture:
        kinds = ("a picture", "a volume") if grid.is_picture else ("a volume", "a picture")
        raise DataError(f"{path}: the mask is {kinds[0]}, but its image is {kinds[1]}. Save both alike.")
    if grid.is_picture:
        raise _size_error(grid, scan, path)
    if _shares_indices(grid, scan.native):
        return np.ascontiguousarray(scan.native.orientation.inward(grid.orientation.outward(values[None]))[0])
    both = f"The mask is {geometry}; the image is {scan.geometry}."
    if _lost_position(grid, scan.native) or _lost_position(scan.native, grid):
        raise DataError(
            f"{path}: the mask or its image was saved without its position (no affine, or the identity). "
            f"{both} Save both with the scan's own header."
        )
    moved = _resample(values, grid, scan)
    if not moved.any() and (values.any() or not _resample(np.ones(values.shape, np.uint8), grid, scan).any()):
        raise DataError(
            f"{path}: the mask does not overlap its image in world space. {both} "
            "Check that they belong together, and that the mask kept the image's header."
        )
    return moved


def align_binary(mask: NDArray[np.bool_], grid: NativeGrid, scan: Scan, path: object) -> NDArray[np.bool_]:
    return align(mask.view(np.uint8), grid, scan, path).view(np.bool_)


def _size_error(grid: NativeGrid, scan: Scan, path: object) -> DataError:
    (height, width), (rows, columns) = grid.shape, scan.native.shape
    advice = (
        "Turn the mask to match the image as a viewer shows it, after any EXIF rotation."
        if (height, width) == (columns, rows)
        else "Save the mask at the image's size."
    )
    return DataError(f"{path}: the mask is {width} x {height} pixels, its image {columns} x {rows}. {advice}")


def _shares_indices(mask: NativeGrid, image: NativeGrid) -> bool:
    """Whether the mask was drawn voxel for voxel, by a tool that kept no position or the second one."""
    if mask.spatial_shape != image.spatial_shape:
        return False
    if not mask.is_placed or not image.is_placed:
        return True
    return image.second_affine is not None and mask.geometry.matches(
        mask.orientation.geometry(image.spatial_shape, image.second_affine)
    )


def _lost_position(grid: NativeGrid, other: NativeGrid) -> bool:
    """An array saved with `np.eye(4)` may overlap its scan by chance, and its axes may be in any order."""
    same_size = sorted(grid.spatial_shape) == sorted(other.spatial_shape)
    return not grid.is_placed or (same_size and np.array_equal(np.abs(grid.affine), np.eye(4)))


def _resample(values: NDArray[Any], grid: NativeGrid, scan: Scan) -> NDArray[Any]:
    from scipy import ndimage

    index_map = scan.geometry.index_map(grid.geometry)
    shift = np.eye(4)
    shift[:3, 3] = -index_map[:3, 3].round()
    if grid.geometry.matches(Geometry(grid.geometry.shape, scan.geometry.affine @ shift)):
        return _pasted(values, shift[:3, 3].astype(int), scan.geometry.shape)
    # "grid-constant" lets the outermost voxels reach their full extent; "constant" stops at their centres.
    moved: NDArray[Any] = ndimage.affine_transform(
        values, index_map, output_shape=scan.geometry.shape, order=0, mode="grid-constant"
    )
    return moved


def _pasted(values: NDArray[Any], corner: NDArray[np.int_], shape: tuple[int, ...]) -> NDArray[Any]:
    """A mask that was only cropped or padded, as segments are, needs no resampling."""
    pasted = np.zeros(shape, values.dtype)
    low, high = corner.clip(0, shape), (corner + values.shape).clip(0, shape)
    if (low < high).all():
        pasted[tuple(map(slice, low, high))] = values[tuple(map(slice, low - corner, high - corner))]
    return pasted
