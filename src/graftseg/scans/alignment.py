"""Put a mask on the grid of its scan, without shifting or clipping any label."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graftseg.runtime.errors import DataError
from graftseg.scans.geometry import LPS_TO_RAS, SAME_GRID_VOXELS, Affine, Geometry
from graftseg.scans.raster import NativeGrid
from graftseg.scans.scan import Scan

_HALF_VOXEL = 0.5
_SAME_STEP = 1e-3
"""Headers round spacings and directions, so two count as equal if they differ by less than this fraction."""
_AT_ORIGIN_MM = 1e-4


def align(values: NDArray[Any], grid: NativeGrid, scan: Scan, path: object) -> NDArray[Any]:
    """Resample the (Z, Y, X) `values` of the mask at `path` from `grid` to the scan's grid, by nearest neighbour.

    Voxels that the mask does not cover are 0. The mask is refused if the headers leave its position in doubt, or if a
    label would fall outside the scan.
    """
    geometry = grid.geometry
    if geometry.matches(scan.geometry, _HALF_VOXEL):
        return np.ascontiguousarray(values)
    if grid.is_2d and scan.native.has_rows and scan.native.spatial_shape == (*grid.shape[::-1], 1):
        # The scan is a single slice, and its mask was saved with the rows and columns of the scan's file.
        return np.ascontiguousarray(scan.native.orientation.to_canonical(values.T[..., None])[0])
    if grid.is_2d != scan.is_2d:
        kinds = ("a 2D image", "a volume") if grid.is_2d else ("a volume", "a 2D image")
        raise DataError(f"{path}: the mask is {kinds[0]}, but its image is {kinds[1]}. Save both in the same form.")
    if grid.is_2d:
        raise _size_error(grid, scan, path)
    if _shares_indices(grid, scan.native):
        return np.ascontiguousarray(
            scan.native.orientation.to_canonical(grid.orientation.from_canonical(values[None]))[0]
        )
    both = f"The mask is {geometry}; the image is {scan.geometry}."
    if _lost_position(grid, scan.native) or _lost_position(scan.native, grid) or _lost_origin(grid, scan):
        raise DataError(
            f"{path}: the mask or its image was saved without its position (no affine, the identity, or an origin "
            f"of 0). {both} Save both with the scan's own header."
        )
    moved = _resample(values, grid, scan)
    if not moved.any() and (values.any() or not _resample(np.ones(values.shape, np.uint8), grid, scan).any()):
        raise DataError(
            f"{path}: the mask does not overlap its image in world space. {both} "
            "Check that they belong together, and that the mask kept the image's header."
        )
    if values.any() and _has_same_size(grid, scan.native):
        raise DataError(
            f"{path}: the mask has as many voxels as its image, but its header puts them elsewhere. {both} "
            "If they match voxel for voxel, give the mask the image's header. If not, resample it onto the image."
        )
    if outside := _count_outside(values, geometry, scan.geometry):
        raise DataError(
            f"{path}: {outside:,} of its {np.count_nonzero(values):,} labelled voxels lie outside its image. {both} "
            "Check that the mask kept the image's header. If the image was cropped, crop the mask too."
        )
    return moved


def align_binary(mask: NDArray[np.bool_], grid: NativeGrid, scan: Scan, path: object) -> NDArray[np.bool_]:
    """Align a boolean mask as `align` does a label map."""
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
    """Return whether the mask matches the image voxel for voxel, although their affines differ.

    That is so if a tool kept no position, kept the header's second affine, or kept only the spacing.
    """
    if mask.spatial_shape != image.spatial_shape:
        return False
    if not mask.has_position or not image.has_position:
        return True
    if any(one.matches(other) for one, other in itertools.product(_positions(mask), _positions(image))):
        return True
    # Tools stack DICOM slices in different orders, so indices alone say nothing about a series.
    return not (mask.has_rows or image.has_rows) and _kept_only_spacing(mask.affine, image.affine)


def _positions(grid: NativeGrid) -> list[Geometry]:
    """Return a geometry for each affine in the header, with the indices in the file's own order."""
    i, j, k = grid.spatial_shape
    return [Geometry((i, j, k), affine) for affine in (grid.affine, grid.second_affine) if affine is not None]


def _kept_only_spacing(mask: Affine, image: Affine) -> bool:
    """Return whether the mask has the image's spacing, an origin of 0, and the image's directions or default ones."""
    spacing = np.linalg.norm(image[:3, :3], axis=0)
    directions = (image[:3, :3] / spacing, np.eye(3), LPS_TO_RAS[:3, :3])
    is_kept = any(np.allclose(mask[:3, :3] / spacing, each, atol=_SAME_STEP) for each in directions)
    return is_kept and _is_at_origin(mask) and not _is_identity(mask)


def _lost_position(grid: NativeGrid, other: NativeGrid) -> bool:
    """Return whether `grid` has no real position. An array saved with `np.eye(4)` may overlap its scan by accident."""
    return not grid.has_position or (_has_same_size(grid, other) and _is_identity(grid.affine))


def _lost_origin(grid: NativeGrid, scan: Scan) -> bool:
    """Return whether only the mask has an origin of 0, and it is neither a crop nor a resampling of the scan."""
    if not _is_at_origin(grid.affine) or _is_at_origin(scan.native.affine):
        return False
    mask, image = grid.geometry, scan.geometry
    is_concentric = np.linalg.norm(mask.centre_mm - image.centre_mm) < max(*mask.spacing_mm, *image.spacing_mm)
    return not is_concentric and _crop_corner(mask, image) is None


def _is_identity(affine: Affine) -> bool:
    return np.array_equal(np.abs(affine), np.eye(4))


def _is_at_origin(affine: Affine) -> bool:
    return bool(np.abs(affine[:3, 3]).max() < _AT_ORIGIN_MM)


def _has_same_size(grid: NativeGrid, other: NativeGrid) -> bool:
    return sorted(grid.spatial_shape) == sorted(other.spatial_shape)


def _count_outside(values: NDArray[Any], mask: Geometry, image: Geometry) -> int:
    """Count the labelled voxels that lie wholly outside the image."""
    index_map, half = mask.index_map(image)[:3], np.divide(image.shape, 2)
    # Voxels that only touch the image's edge lie outside, however the headers were rounded.
    reach = half + np.abs(index_map[:, :3]).sum(axis=1) * (_HALF_VOXEL - SAME_GRID_VOXELS)
    count = 0
    for z in np.flatnonzero(values.any(axis=(1, 2))):
        centres = np.argwhere(values[z]) @ index_map[:, 1:3].T + index_map[:, 0] * z + index_map[:, 3]
        count += int(np.count_nonzero((np.abs(centres + _HALF_VOXEL - half) > reach).any(axis=1)))
    return count


def _crop_corner(mask: Geometry, image: Geometry) -> NDArray[np.int_] | None:
    """Return the image's index of the mask's first voxel, if the mask's grid is a cropped or padded image grid."""
    index_map, shift = mask.index_map(image), np.eye(4)
    shift[:3, 3] = index_map[:3, 3].round()
    # The corners alone would not show that a single slice is thicker than the image's.
    is_crop = np.allclose(index_map, shift, atol=SAME_GRID_VOXELS)
    return shift[:3, 3].astype(int) if is_crop and mask.matches(Geometry(mask.shape, image.affine @ shift)) else None


def _resample(values: NDArray[Any], grid: NativeGrid, scan: Scan) -> NDArray[Any]:
    from scipy import ndimage

    if (corner := _crop_corner(grid.geometry, scan.geometry)) is not None:
        return _pasted(values, corner, scan.geometry.shape)
    index_map = scan.geometry.index_map(grid.geometry)
    # "grid-constant" lets the outermost voxels reach their full extent; "constant" stops at their centres.
    moved: NDArray[Any] = ndimage.affine_transform(
        values, index_map, output_shape=scan.geometry.shape, order=0, mode="grid-constant"
    )
    return moved


def _pasted(values: NDArray[Any], corner: NDArray[np.int_], shape: tuple[int, ...]) -> NDArray[Any]:
    """Copy a mask that was only cropped or padded into an array of `shape`, with its first voxel at `corner`."""
    pasted = np.zeros(shape, values.dtype)
    low, high = corner.clip(0, shape), (corner + values.shape).clip(0, shape)
    if (low < high).all():
        source = tuple(map(slice, low - corner, high - corner, strict=True))
        pasted[tuple(map(slice, low, high, strict=True))] = values[source]
    return pasted
