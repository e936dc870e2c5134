"""Recognise DICOM files, and open them."""

import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from graftseg.runtime.errors import DataError
from graftseg.scans.dicom.privacy import without_warnings
from graftseg.scans.limits import MAX_DEFLATED_DICOM_BYTES
from graftseg.scans.payload import inflated_size

if TYPE_CHECKING:
    from pydicom import Dataset

ENDINGS = (".dcm", ".dicom", ".ima")
_MAGIC_AT = 128
_HEAD_BYTES = 2048
_DEFLATED = b"1.2.840.10008.1.2.1.99"
# Older systems leave out the preamble. Their files start with an early tag of group 2 or 8, and soon name a class.
_BARE_START = re.compile(rb"[\x02\x08]\x00[\x00-\x16]\x00.{0,512}1\.2\.840\.10008\.", re.DOTALL)


def is_dicom(path: Path) -> bool:
    """Return whether a file is DICOM, by its ending or else by its first bytes, since a PACS gives files any name."""
    if path.name.lower().endswith(ENDINGS):
        return True
    try:
        if not path.is_file():  # Reading a pipe would never end.
            return False
        with path.open("rb") as file:
            return _looks_like_dicom(file.read(_HEAD_BYTES))
    except OSError:
        return False


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Wrap code that reads a file's elements. pydicom parses each on first use, and a bad one fails in many ways."""
    try:
        with without_warnings():
            yield
    except DataError, MemoryError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise DataError(f"{path}: cannot be read ({error.strerror}).") from error
        raise DataError(f"{path}: this DICOM file is truncated or damaged. Export or copy it again.") from error


def read_dataset(path: Path, *, stop_before_pixels: bool = False) -> Dataset:
    with path.open("rb") as file:
        return read_from(file, path, stop_before_pixels=stop_before_pixels)


def read_from(file: BinaryIO, path: Path, **options: Any) -> Dataset:
    import pydicom

    head = file.read(_HEAD_BYTES)
    if not _looks_like_dicom(head):
        raise DataError(f"{path}: not a DICOM file, or truncated within its header. Export or copy it again.")
    if _DEFLATED in head:
        _check_deflated(head, path)
    file.seek(0)
    return pydicom.dcmread(file, force=True, **options)


def _looks_like_dicom(head: bytes) -> bool:
    return head.startswith(b"DICM", _MAGIC_AT) or _BARE_START.match(head) is not None


def _check_deflated(head: bytes, path: Path) -> None:
    """Refuse a deflated file that is too large, since pydicom unpacks all of it even to read the header.

    The deflate stream starts after the file's meta group.
    """
    start = _MAGIC_AT + 4 if head.startswith(b"DICM", _MAGIC_AT) else 0
    (length,) = struct.unpack_from("<I", head, start + 8)
    end, limit = start + 12 + length, MAX_DEFLATED_DICOM_BYTES
    if _DEFLATED in head[:end] and inflated_size(path, end, -zlib.MAX_WBITS, limit) > limit:
        raise DataError(f"{path}: it unpacks to over the limit of {limit:,} bytes. Export it without deflate.")
