"""Read and write NIfTI-1 and NIfTI-2 volumes.

nibabel parses the header only. Its loader repairs headers and scales in float64, whereas a label map must get exactly
the header that came in, and a scan should never take twice its size in memory.
"""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from io import BufferedIOBase, BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from isal import igzip, isal_zlib
from numpy.typing import NDArray

from graftseg.runtime.errors import DataError
from graftseg.runtime.files import regular
from graftseg.scans.geometry import Affine, is_usable, without_shear
from graftseg.scans.limits import check_volume_size
from graftseg.scans.raster import NativeGrid, Raster
from graftseg.scans.scan import Scan, read_only_numbers

if TYPE_CHECKING:
    from nibabel.nifti1 import Nifti1Header
    from nibabel.spatialimages import SpatialImage

GZIP_MAGIC = b"\x1f\x8b"
MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # The keys are the xyzt_units of metres and microns.
NO_EXTENSIONS = bytes(4)
MAX_DATA_OFFSET = 2**28
MAX_NIFTI1_AXIS = 2**15 - 1
_PART_VOXELS = 2**22
GRID_FIELDS = (
    *("pixdim", "xyzt_units", "toffset", "dim_info", "qform_code", "sform_code"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("srow_x", "srow_y", "srow_z"),
)


def read(path: Path) -> Raster:
    """Read the volume, with its fourth or fifth axis, or its RGB components, as channels."""
    # A damaged header may hold any bits. Values that are not finite are handled where they are used.
    with _opened(path) as stream, np.errstate(all="ignore"):
        header = _read_header(stream, path)
        shape = _shape(header, path)
        values = _read_values(stream, header, shape, path)
        return _raster(_scaled(values, header["scl_slope"], header["scl_inter"]), header, shape)


def raster_of(image: SpatialImage, source: str) -> Raster:
    """Convert any nibabel image in memory, as if it were saved as NIfTI and read again."""
    from nibabel import Nifti1Image, Nifti1Pair, Nifti2Header, Nifti2Image
    from nibabel.arrayproxy import ArrayProxy

    stored, own = image.dataobj, image.header if isinstance(image, Nifti1Pair) else None
    # A new image brings a copy of the header in line with the affine and the shape, as saving does.
    kind = Nifti2Image if isinstance(own, Nifti2Header) else Nifti1Image
    header = kind(stored, image.affine, own, dtype=np.float32).header  # type: ignore[no-untyped-call]
    shape = _shape(header, source)
    with np.errstate(all="ignore"):
        try:
            if type(stored) is ArrayProxy:
                values, scaling = stored.get_unscaled(), (stored.slope, stored.inter)
            else:
                values, scaling = np.asarray(stored), (1, 0) if own is None else (own["scl_slope"], own["scl_inter"])
        except (OSError, EOFError, zlib.error) as error:  # nibabel reads the image's file only now.
            name = image.get_filename() or source
            raise DataError(f"{name}: the file is missing, truncated or damaged. Copy it again.") from error
        values = values if values.dtype.names else read_only_numbers(values, source)
        return _raster(_scaled(values, *scaling), header, shape)


def count_frames(path: Path) -> int:
    """Return the length of the fourth axis, from the header alone."""
    with _opened(path) as stream:
        return _frames(_shape(_read_header(stream, path), path))


def encode(labels: NDArray[Any], like: Scan, path: Path, slope: float = 1) -> bytes:
    """Encode a label map with the grid fields of the scan's header. Free text is dropped, as it can name a patient."""
    from nibabel import Nifti1Header, Nifti2Header

    values, affine = like.to_volume(labels)
    if values.shape[3] == 1:
        values = values[..., 0] if like.is_2d else values.reshape(like.native.shape)
    original = like.native.header
    if isinstance(original, Nifti1Header):
        header = type(original)()
        for field in GRID_FIELDS:
            header[field] = original[field]
    else:
        header = Nifti1Header() if max(values.shape) <= MAX_NIFTI1_AXIS else Nifti2Header()
        # A qform cannot hold the shear of a tilted gantry. ITK cannot either, and opens the file only by its qform.
        header.set_qform(without_shear(affine), code="aligned")
        header.set_sform(affine, code="aligned")
        header.set_xyzt_units("mm")
    header["dim"] = (values.ndim, *values.shape, *(1,) * (7 - values.ndim))
    header["vox_offset"] = header.single_vox_offset
    header.set_data_dtype(values.dtype)
    header["scl_slope"], header["scl_inter"] = slope, 0
    content, is_packed = BytesIO(), path.suffix.lower() == ".gz"
    with igzip.IGzipFile(fileobj=content, mode="wb", mtime=0) if is_packed else nullcontext(content) as stream:
        stream.write(header.binaryblock + NO_EXTENSIONS)
        for part in np.array_split(values.T, math.ceil(values.size / _PART_VOXELS)):
            stream.write(part.tobytes())
    return content.getvalue()


def _raster(values: NDArray[Any], header: Nifti1Header, shape: tuple[int, ...]) -> Raster:
    values = values.reshape((*(*shape, 1, 1)[:3], -1), order="F")
    if values.dtype.names:
        values = np.concatenate([values[colour] for colour in "RGB"], axis=3)
    native = _native_grid(header, shape if values.shape[3] == 1 else shape[:3])
    return Raster(native.orientation.to_canonical(values), native, may_be_time=_frames(shape) > 1)


@contextmanager
def _opened(path: Path) -> Iterator[BufferedIOBase]:
    with regular(path).open("rb") as file:
        try:
            # Browsers unpack downloads and people rename them, so the ending does not show whether a file is gzipped.
            yield igzip.IGzipFile(fileobj=file) if file.peek(2).startswith(GZIP_MAGIC) else file
        except (EOFError, isal_zlib.error, igzip.BadGzipFile) as error:  # type: ignore[misc]
            raise DataError(f"{path}: the file is truncated or damaged ({error}). Copy it again.") from error


def _read_header(stream: BufferedIOBase, path: Path) -> Nifti1Header:
    from nibabel import Nifti1Header, Nifti2Header

    block = stream.read(Nifti1Header.sizeof_hdr)
    kind = Nifti1Header
    if block[4:7] == Nifti2Header.single_magic:
        kind = Nifti2Header
        block += stream.read(kind.sizeof_hdr - len(block))
    if len(block) == kind.sizeof_hdr:
        header = kind(block, check=False)  # type: ignore[no-untyped-call]
        if header["magic"] == kind.single_magic:
            return header
    raise DataError(f"{path}: not a NIfTI file, or truncated within its header. Export or copy it again.")


def _shape(header: Nifti1Header, path: object) -> tuple[int, ...]:
    rank, *lengths = header["dim"].tolist()
    if not 2 <= rank <= 7:
        raise DataError(f"{path}: the header gives {rank} axes, where a scan has 2 to 7. Export it again.")
    shape = tuple(lengths[:rank])
    check_volume_size(path, shape)
    return shape


def _frames(shape: tuple[int, ...]) -> int:
    return shape[3] if len(shape) > 3 else 1


def _read_values(stream: BufferedIOBase, header: Nifti1Header, shape: tuple[int, ...], path: Path) -> NDArray[Any]:
    try:
        dtype = header.get_data_dtype()
    except KeyError:
        dtype = np.dtype("V")
    if dtype.kind not in "iuf" and not dtype.names:
        raise DataError(
            f"{path}: NIfTI data type {header['datatype']} does not hold real numbers. "
            "Save it as integers or floats (for complex data, the magnitude)."
        )
    offset = float(header["vox_offset"])
    if not 0 <= offset <= MAX_DATA_OFFSET:
        raise DataError(f"{path}: the header is damaged (voxels at byte {offset:g}). Export it again.")
    stream.seek(max(int(offset), header.single_vox_offset))
    expected = math.prod(shape) * dtype.itemsize
    content = stream.read(expected)
    if len(content) < expected:
        raise DataError(f"{path}: truncated, with {len(content):,} of {expected:,} bytes. Copy it again.")
    stream.read(1)  # gzip verifies its checksum only when it reaches the end.
    return np.frombuffer(content, dtype)


def _scaled(values: NDArray[Any], slope: float, intercept: float) -> NDArray[Any]:
    slope, intercept = float(slope), float(intercept) if math.isfinite(intercept) else 0.0
    if values.dtype.names or slope == 0 or not math.isfinite(slope) or (slope, intercept) == (1, 0):
        return values
    scaled: NDArray[np.float32] = np.multiply(values, slope, dtype=np.float32)
    scaled += intercept
    return scaled


def _native_grid(header: Nifti1Header, shape: tuple[int, ...]) -> NativeGrid:
    """Return the grid that the sform gives, or else the qform, or else the voxel sizes with the axes taken as RAS."""
    steps = np.abs(header["pixdim"][1:4]).astype(np.float64)
    steps[~np.isfinite(steps) | (steps == 0)] = 1
    forms = [_sform(header, steps), _qform(header, steps)]
    usable = [form for form in forms if form is not None and is_usable(form)]
    to_mm = np.diag([MM_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1.0)] * 3 + [1.0])
    affine, *others = (to_mm @ form for form in usable or [np.diag([*steps, 1.0])])
    return NativeGrid(
        shape, affine, header=header, has_position=bool(usable), second_affine=others[0] if others else None
    )


def _sform(header: Nifti1Header, steps: NDArray[np.float64]) -> Affine | None:
    if header["sform_code"] <= 0:
        return None
    affine: Affine = header.get_sform()
    if not affine[:3, 2].any():  # Writers of single slices may leave the third axis out.
        normal = np.cross(affine[:3, 0], affine[:3, 1])
        affine[:3, 2] = normal * steps[2] / (np.linalg.norm(normal) or 1)
    return affine


def _qform(header: Nifti1Header, steps: NDArray[np.float64]) -> Affine | None:
    if header["qform_code"] <= 0:
        return None
    repaired = header.copy()
    repaired["pixdim"][:4] = (-1 if header["pixdim"][0] < 0 else 1, *steps)
    try:
        return np.asarray(repaired.get_qform())
    except ValueError:  # The quaternion is not a rotation.
        return None
