"""Read voxels and grids through SimpleITK, which is imported only when a file needs it."""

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
from graftseg.scans.limits import check_volume_size
from graftseg.scans.payload import Payload
from graftseg.scans.raster import NativeGrid, Raster
from graftseg.scans.scan import Scan, raster_2d, read_only_numbers

if TYPE_CHECKING:
    from SimpleITK import Image, ImageFileReader

MM_PER_UNIT = {"": 1.0, "?": 1.0, "mm": 1.0, "cm": 10.0, "m": 1000.0, "um": 1e-3, "µm": 1e-3, "μm": 1e-3, "nm": 1e-6}
MM_PER_UNIT |= {"millimeter": 1.0, "centimeter": 10.0, "meter": 1000.0, "micrometer": 1e-3, "micron": 1e-3}

_DICOM_CLASS, _DICOM_POSITION = "0008|0016", "0020|0032"
_VOLUME_KEYS = {"ITK_InputFilterName", "qform_code", _DICOM_POSITION}
"""ITK sets one of these keys on an image that it reads from NRRD, MetaImage, NIfTI or a DICOM slice."""


@dataclass(frozen=True)
class TextHeader:
    """The fields of a NRRD or MetaImage header that ITK does not pass on. `io` names ITK's reader for the format.

    `grid_fields` are the fields that position the voxels. They are empty if they would not fit a label map.
    """

    path: Path
    io: str
    payload: Payload
    is_text: bool
    unit: str
    has_position: bool
    grid_fields: dict[str, str]


def read(header: TextHeader) -> Raster:
    """Read the volume, with its fourth axis or its voxels' components as channels."""
    with _reader(header.path, header.io) as reader:
        reader.ReadImageInformation()
        size, components = _checked_size(reader.GetSize(), reader.GetNumberOfComponents(), header.path)
        # A number that is stored as text takes at least one byte.
        header.payload.check(math.prod(size) * components * (1 if header.is_text else _item_bytes(reader)))
        affine = _affine(reader, header.unit, header.path)
    with voxel_view(header.path, header.io, header.path) as voxels:
        return _volume(np.array(voxels), size, affine, header=header, has_position=header.has_position)


def raster_of(image: Image, source: str) -> Raster:
    """Convert an image in memory. One with two axes is a 2D image, unless it was read from a format for volumes."""
    import SimpleITK

    size, components = _checked_size(image.GetSize(), image.GetNumberOfComponentsPerPixel(), source)
    values, keys = read_only_numbers(SimpleITK.GetArrayViewFromImage(image), source), set(image.GetMetaDataKeys())
    affine = _affine(image, image.GetMetaData("ITK_VoxelUnits") if "ITK_VoxelUnits" in keys else "", source)
    is_flat = len(size) == 2 or (size[2:] == (1,) and _DICOM_CLASS in keys)
    if is_flat and components <= 4 and not keys & _VOLUME_KEYS:
        flat = raster_2d(values.reshape(size[1], size[0], components))
        native = replace(flat.native, second_affine=affine[:, [1, 0, 2, 3]], array_shape=size[::-1])
        return replace(flat, native=native)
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
def voxel_view(path: Path, io: str, source: Path) -> Iterator[NDArray[Any]]:
    """Yield a file's (Z, Y, X) or (Z, Y, X, C) values in ITK's memory, which is then freed. Errors name `source`."""
    import SimpleITK

    with _reader(path, io, source) as reader:
        image = reader.Execute()
    yield SimpleITK.GetArrayViewFromImage(image)


def own_grid_fields(like: Scan, io: str, frames: int) -> dict[str, str]:
    """Return the scan's own grid fields, if it came from this format and has as many frames as the label map."""
    header = like.native.header
    if isinstance(header, TextHeader) and header.io == io and frames == len(like.pixels):
        return header.grid_fields
    return {}


def lps_vectors(affine: Affine) -> list[list[float]]:
    """Return the steps along I, J and K, and then the origin, in ITK's world coordinates."""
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
    """Make a raster of an `array` in SimpleITK's order. `grid` holds the other fields of the `NativeGrid`."""
    values = np.moveaxis(array.reshape(*size[::-1], -1), -1, 0).T.reshape((*(*size, 1)[:3], -1), order="F")
    return Raster.of_volume(values, NativeGrid(size if values.shape[3] == 1 else (*size, 1)[:3], affine, **grid))


def _checked_size(size: tuple[int, ...], components: int, path: object) -> tuple[tuple[int, ...], int]:
    check_volume_size(path, (*(*size, 1, 1)[:3], *size[3:], components) if components > 1 else size)
    return size, components


def _item_bytes(reader: ImageFileReader) -> int:
    import SimpleITK

    name = SimpleITK.GetPixelIDValueAsString(reader.GetPixelID())
    bits = re.search(r"(\d+)-bit", name)
    if bits is None or "complex" in name:
        raise DataError(f"{reader.GetFileName()}: it does not hold real numbers. Save it as integers or floats.")
    return int(bits[1]) // 8


def _affine(image: Any, unit: str, source: object) -> Affine:
    """Return the affine of an `Image` or an `ImageFileReader`, which share these methods but no base class."""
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
    return np.asarray(LPS_TO_RAS @ affine)
