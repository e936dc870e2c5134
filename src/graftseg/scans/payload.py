"""Locate the voxel data that follows a header, and check that it is complete."""

import os
import zlib
from dataclasses import dataclass
from pathlib import Path

from graftseg.runtime.errors import DataError

GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_CHUNK_BYTES = 2**14  # Deflate can expand a chunk about a thousandfold.


@dataclass(frozen=True)
class Payload:
    """The voxel data that starts at byte `offset` of `path`."""

    path: Path
    offset: int
    is_compressed: bool

    def check(self, expected: int) -> None:
        """Refuse the data unless it holds `expected` bytes. This runs before ITK allocates memory for them.

        Without the check, ITK would also return noise for a damaged compressed MetaImage, with no error.
        """
        if not self.is_compressed:
            found = max(self.path.stat().st_size - self.offset, 0)
        elif (found := inflated_size(self.path, self.offset, GZIP_OR_ZLIB, expected)) > expected:
            raise DataError(f"{self.path}: it unpacks to more than its header's {expected:,} bytes. Export it again.")
        if found < expected:
            raise DataError(f"{self.path}: truncated, with {found:,} of {expected:,} bytes. Copy it again.")


def inflated_size(path: Path, offset: int, window_bits: int, limit: int) -> int:
    """Return the size that the deflate stream at `offset` unpacks to. Counting stops once it is over `limit`."""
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
    """Return the data file that a header names. It must lie in the header's folder, since headers are not trusted."""
    if name.startswith("LIST") or "%" in name:
        raise DataError(f"{header}: its voxels are spread over several files ({name}). Save it as one file.")
    path = header.parent / name
    # If the header is itself a link, as data version control leaves it, its data file may be a link too.
    resolve = os.path.abspath if header.is_symlink() and ".." not in path.parts else os.path.realpath
    if "\0" in name or not Path(resolve(path)).is_relative_to(resolve(header.parent)):
        raise DataError(f"{header}: its data file, {name}, lies outside its folder. Put the two together.")
    if not path.is_file():
        raise DataError(f"{header}: its data file, {name}, is missing. Put the two together.")
    return path
