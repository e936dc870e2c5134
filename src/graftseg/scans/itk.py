"""Voxels and grids through SimpleITK, which is imported only once a file needs it."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from graftseg.runtime.errors import DataError
from graftseg.scans.geometry import LPS_TO_RAS, Affine, is_usable
from graftseg.scans.limits import MAX_FRAMES, MAX_VOXELS, check_count, check_size
from graftseg.scans.orientation import Orientation
from graftseg.scans.payload import Payload
from graftseg.scans.raster import NativeGrid, Raster
from graftseg.scans.scan import Scan, borrowed_numbers, raster_2d

if TYPE_CHECKING:
    from SimpleITK import Image, ImageFileReader

MM_PER_UNIT = {"": 1.0, "?": 1.0, "mm": 1.0, "cm": 10.0, "m": 1000.0, "um": 1e-3, "µm": 1e-3, "μm": 1e-3, "nm": 1e-6}
MM_PER_UNIT |= {"millimeter": 1.0, "centimeter": 10.0, "meter": 1000.0, "micrometer": 1e-3, "micron": 1e-3}

_DICOM_CLASS, _DICOM_POSITION = "0008|0016", "0020|0032"
_VOLUME_KEYS = {"ITK_InputFilterName", "qform_code", _DICOM_POSITION}
"""ITK notes one of these on what it reads from NRRD or MetaImage, from NIfTI, or from a DICOM slice."""


@dataclass(frozen=True)
class TextHeader:
    """What a NRRD or MetaImage header says that ITK does not pass on. `io` names ITK's reader for it.

    `grid_fields` are those that place the voxels; they are empty where they would not fit a label map.
    """

    path: Path
    io: str
    payload: Payload
    is_text: bool
    unit: str
    is_placed: bool
    grid_fields: dict[str, str]


def read(header: TextHeader) -> Raster:
    """The volume, with its fourth axis or its voxels' components as channels."""
    with _reader(header.path, header.io) as reader:
        reader.ReadImageInformation()
        size, components = _checked_size(reader.GetSize(), reader.GetNumberOfComponents(), header.path)
        # Numbers written out as text take a character each, at the least.
        header.payload.check(math.prod(size) * components * (1 if header.is_text else _item_bytes(reader)))
        affine = _affine(reader, header.unit, header.path)
    with viewing(header.path, header.io, header.path) as voxels:
        return _volume(np.array(voxels), size, affine, header=header, is_placed=header.is_placed)


def raster_of(image: Image, source: str) -> Raster:
    """The same for an image in memory. A 2D one is a picture, unless it was read from a format for volumes."""
    import SimpleITK

    size, components = _checked_size(image.GetSize(), image.GetNumberOfComponentsPerPixel(), source)
    values, keys = borrowed_numbers(SimpleITK.GetArrayViewFromImage(image), source), set(image.GetMetaDataKeys())
    affine = _affine(image, image.GetMetaData("ITK_VoxelUnits") if "ITK_VoxelUnits" in keys else "", source)
    is_flat = len(size) == 2 or (size[2:] == (1,) and _DICOM_CLASS in keys)
    if is_flat and components <= 4 and not keys & _VOLUME_KEYS:
        picture = raster_2d(values.reshape(size[1], size[0], components))
        native = replace(picture.native, second_affine=affine[:, [1, 0, 2, 3]], array_shape=size[::-1])
        return replace(picture, native=native)
    # An array from SimpleITK has a voxel's components last, and a fourth axis first.
    axes = (2, 1, 0, 3) if components > 1 else (3, 2, 1, 0)
    shape = size if math.prod(size[3:]) == 1 else size[:3]
    return _volume(values, size, affine, array_axes=axes, array_shape=shape[::-1])


def count_frames(header: TextHeader) -> int:
    with _reader(header.path, header.io) as reader:
        reader.ReadImageInformation()
        size, components = _checked_size(reader.GetSize(), reader.GetNumberOfComponents(), header.path)
    return math.prod(size[3:]) * components


@contextmanager
def viewing(path: Path, io: str, source: Path) -> Iterator[NDArray[Any]]:
    """A file's (Z, Y, X) or (Z, Y, X, C) values in ITK's memory, which is freed afterwards. Errors name `source`."""
    import SimpleITK

    with _reader(path, io, source) as reader:
        image = reader.Execute()
    yield SimpleITK.GetArrayViewFromImage(image)


def own_grid_fields(like: Scan, io: str, frames: int) -> dict[str, str]:
    """The scan's own grid fields, if it came from this format and has as many frames as the label map."""
    header = like.native.header
    return (
        header.grid_fields if isinstance(header, TextHeader) and header.io == io and frames == len(like.pixels) else {}
    )


def lps_vectors(affine: Affine) -> list[list[float]]:
    """The steps along I, J and K, then the origin, as ITK's world has them."""
    vectors: list[list[float]] = ((LPS_TO_RAS @ affine)[:3].T + 0.0).tolist()
    return vectors


@contextmanager
def _reader(path: Path, io: str, source: Path | None = None) -> Iterator[ImageFileReader]:
    import SimpleITK

    if re.search("[\ud800-\udfff]", str(path)):
        raise DataError(f"{source or path}: its path is not valid Unicode, which ITK needs. Rename it.")
    reader = SimpleITK.ImageFileReader()
    reader.SetImageIO(io)
    reader.SetFileName(str(path))
    try:
        yield reader
    except RuntimeError as error:
        cause = re.sub(r"^.*(\(0x\w+\)|\[nrrd\] \w+|ERROR): ", "", str(error).strip().splitlines()[-1])
        cause = "no reason given" if cause.startswith("Reason:") else cause.rstrip(".")
        raise DataError(
            f"{source or path}: damaged, or in a form that is not read ({cause}). Export it again."
        ) from error


def _volume(array: NDArray[Any], size: tuple[int, ...], affine: Affine, **grid: Any) -> Raster:
    """`array` is in SimpleITK's order, and `grid` has the other fields of the `NativeGrid`."""
    values = np.moveaxis(array.reshape(*size[::-1], -1), -1, 0).T.reshape((*(*size, 1)[:3], -1), order="F")
    native = NativeGrid(size if values.shape[3] == 1 else (*size, 1)[:3], affine, Orientation.nearest(affine), **grid)
    return Raster(native.orientation.inward(values), native, may_be_time=values.shape[3] > 1)


def _checked_size(size: tuple[int, ...], components: int, path: object) -> tuple[tuple[int, ...], int]:
    check_size(path, (*size, components) if components > 1 else size, MAX_VOXELS)
    if sum(length > 1 for length in (*size[3:], components)) > 1:
        raise DataError(f"{path}: it has both frames and channels. Save a file for each frame.")
    check_count(path, math.prod(size[3:]) * components, "frames", MAX_FRAMES)
    return size, components


def _item_bytes(reader: ImageFileReader) -> int:
    import SimpleITK

    name = SimpleITK.GetPixelIDValueAsString(reader.GetPixelID())
    bits = re.search(r"(\d+)-bit", name)
    if bits is None or "complex" in name:
        raise DataError(f"{reader.GetFileName()}: it does not hold real numbers. Save it as integers or floats.")
    return int(bits[1]) // 8


def _affine(image: Any, unit: str, source: object) -> Affine:
    """Of an `Image` or an `ImageFileReader`, which share these methods but no base class."""
    mm = MM_PER_UNIT.get(unit.lower().replace("tre", "ter").removesuffix("s"))
    if mm is None:
        raise DataError(f"{source}: its unit of length, {unit!r}, is not known. Save it in mm.")
    rank = image.GetDimension()
    kept, affine = min(rank, 3), np.eye(4)
    steps = np.reshape(image.GetDirection(), (rank, rank)) * image.GetSpacing()
    affine[:kept, :kept] = steps[:kept, :kept] * mm
    affine[:kept, 3] = np.multiply(image.GetOrigin()[:kept], mm)
    if not is_usable(affine):
        raise DataError(f"{source}: its spacing and directions span no volume. Export it again.")
    return LPS_TO_RAS @ affine
