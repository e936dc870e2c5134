"""Reading and writing by a file's ending. A format is one module and its rows in these tables."""

import contextlib
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graftseg.errors import DataError
from graftseg.scans import nifti, picture
from graftseg.scans.raster import Raster
from graftseg.scans.scan import Scan

READERS: dict[str, Callable[[Path], Raster]] = {
    **dict.fromkeys((".nii", ".nii.gz"), nifti.read),
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp"), picture.read),
}
ENCODERS: dict[str, Callable[[NDArray[Any], Scan, Path], bytes]] = {
    ".nii": nifti.encode,
    ".nii.gz": nifti.encode,
    ".png": picture.encode,
}
# Known so that a folder of them gets a message, rather than being passed over as junk.
NOT_READ = {
    **dict.fromkeys((".nrrd", ".nhdr", ".seg.nrrd"), "NRRD"),
    **dict.fromkeys((".mha", ".mhd"), "MetaImage"),
    **dict.fromkeys((".dcm", ".dicom", ".ima"), "DICOM"),
    **dict.fromkeys((".mgz", ".mgh"), "MGH"),
    ".hdr": "Analyze",
    ".gif": "GIF",
    ".webp": "WebP",
}
_ENDINGS = tuple(sorted([*READERS, *NOT_READ], key=len, reverse=True))


def is_scan_name(name: str) -> bool:
    """Whether a file name ends as scans and masks do, in a format that is read or not."""
    return name.lower().endswith(_ENDINGS)


def is_picture_name(name: str) -> bool:
    return READERS.get(_ending(Path(name))) is picture.read


def stem(path: Path) -> str:
    """The file's name without its ending: `a.1.nii.gz` gives `a.1`."""
    return path.name[: len(path.name) - len(_ending(path))] or path.name


def label_suffix(path: Path) -> str:
    """The ending of this file's label map: a volume keeps its format, and a picture gets PNG."""
    return _ending(path) if _ending(path) in ENCODERS else ".png"


def read_raster(path: Path) -> Raster:
    """A file's values as stored, in the inside orientation."""
    reader = READERS.get(_ending(path))
    if reader is None:
        raise DataError(
            f"{path}: {NOT_READ.get(_ending(path), 'this format')} is not read. "
            "Convert it to NIfTI (.nii, .nii.gz), PNG, JPEG, TIFF or BMP."
        )
    try:
        return reader(path)
    except OSError as error:
        raise DataError(f"{path}: cannot be read ({error.strerror or error}).") from error
    except MemoryError as error:
        raise DataError(f"{path}: too large for this machine's memory. Crop or shrink it.") from error


def count_frames(path: Path) -> int:
    """The length of a file's fourth axis, without decoding it. 1 for a file that `read_raster` refuses."""
    if READERS.get(_ending(path)) is nifti.read:
        with contextlib.suppress(OSError, DataError):
            return nifti.count_frames(path)
    return 1


def read_scan(paths: Path | Sequence[Path]) -> Scan:
    """One scan from one file, or from several on one grid that are its channels."""
    files = [Path(paths)] if isinstance(paths, str | Path) else [Path(path) for path in paths]
    if not files:
        raise DataError("No file was given to read a scan from.")
    first, *others = (Scan.from_raster(read_raster(path), path) for path in files)
    for path, other in zip(files[1:], others, strict=True):
        if other.is_picture != first.is_picture or not other.geometry.matches(first.geometry):
            raise DataError(
                f"{path}: this channel is {other.geometry}, but {files[0].name} is {first.geometry}. "
                "Resample the channels to one grid."
            )
    if not others:
        return first
    return Scan(np.concatenate([scan.pixels for scan in (first, *others)]), first.geometry, first.native)


def write_labels(labels: NDArray[Any], like: Scan, path: Path) -> None:
    """Write a label map (Z, Y, X) or (T, Z, Y, X) on the grid of the input, whole or not at all."""
    encode = ENCODERS.get(_ending(path))
    if encode is None:
        raise DataError(f"{path}: label maps are written as {', '.join(ENCODERS)}. Use one of these endings.")
    if labels.dtype.kind not in "biu" or labels.min() < 0 or labels.shape[-3:] != like.geometry.shape:
        raise ValueError(f"expected whole numbers from 0 up, on the grid {like.geometry.shape}")
    content = encode(labels.astype(np.min_scalar_type(int(labels.max())), copy=False), like, path)
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        raise DataError(f"{path}: cannot be written ({error.strerror or error}).") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _ending(path: Path) -> str:
    name = path.name.lower()
    return next((ending for ending in _ENDINGS if name.endswith(ending)), path.suffix.lower())
