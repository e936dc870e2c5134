"""The voxel bytes behind a header: where they lie, and whether they are whole."""

import os
import zlib
from dataclasses import dataclass
from pathlib import Path

from graftseg.runtime.errors import DataError

GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_CHUNK_BYTES = 2**14  # which deflate can grow about a thousandfold


@dataclass(frozen=True)
class Payload:
    """Voxels that start at byte `offset` of `path`."""

    path: Path
    offset: int
    is_compressed: bool

    def check(self, expected: int) -> None:
        """Refuse it unless it holds `expected` bytes, before ITK sets memory aside for them.

        ITK also gives noise for a damaged compressed MetaImage, with no error.
        """
        if not self.is_compressed:
            found = max(self.path.stat().st_size - self.offset, 0)
        elif (found := inflated_size(self.path, self.offset, GZIP_OR_ZLIB, expected)) > expected:
            raise DataError(f"{self.path}: it unpacks to more than its header's {expected:,} bytes. Export it again.")
        if found < expected:
            raise DataError(f"{self.path}: truncated, with {found:,} of {expected:,} bytes. Copy it again.")


def inflated_size(path: Path, offset: int, window_bits: int, limit: int) -> int:
    """What the deflate stream at `offset` unpacks to, counted only until it is over `limit`."""
    inflater, size = zlib.decompressobj(window_bits), 0
    try:
        with path.open("rb") as file:
            file.seek(offset)
            while size <= limit and not inflater.eof:
                if not (chunk := file.read(_CHUNK_BYTES)):
                    raise zlib.error("it ends early")
                size += len(inflater.decompress(chunk))
    except zlib.error as error:
        raise DataError(f"{path}: the file is truncated or damaged ({error}). Copy it again.") from error
    return size


def detached_file(header: Path, name: str) -> Path:
    """The one data file that a header names. A header from elsewhere must not get to read any file it likes."""
    if name.startswith("LIST") or "%" in name:
        raise DataError(f"{header}: its voxels are spread over several files ({name}). Save it as one file.")
    path = header.parent / name
    # Where the header is a link itself, as data version control leaves it, its data file may be one too.
    place = os.path.abspath if header.is_symlink() and ".." not in path.parts else os.path.realpath
    if "\0" in name or not Path(place(path)).is_relative_to(place(header.parent)):
        raise DataError(f"{header}: its data file, {name}, lies outside its folder. Put the two together.")
    if not path.is_file():
        raise DataError(f"{header}: its data file, {name}, is missing. Put the two together.")
    return path
