"""Safe file access: reading only regular files, and writing atomically."""

import errno
import hashlib
import os
import secrets
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from graftseg.runtime.errors import DataError


def regular(path: Path) -> Path:
    """Return the path, or raise OSError if it is a pipe, a socket or a device, where reading might never end."""
    mode = path.stat().st_mode
    if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):  # opening a folder gives an error of its own
        raise OSError(errno.EINVAL, "not a regular file", str(path))
    return path


PARTIAL = ".partial"
"""The ending of a hidden file or folder that is still being written."""


def is_replaceable(path: Path, is_earlier_output: Callable[[], bool]) -> bool:
    """Whether writing to `path` loses nothing: there is no file, an empty one, or an earlier output for this input."""
    try:
        return not os.path.lexists(path) or (path.is_file() and (not path.stat().st_size or is_earlier_output()))
    except OSError:
        return False


def file_sha256(path: Path) -> str:
    with regular(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_atomically(content: bytes, path: Path) -> None:
    """Write a result for the user. A failure raises `DataError`, and leaves any old content."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_content(content, path, path.with_name(f".{secrets.token_hex(8)}{PARTIAL}"))
    except OSError as error:
        raise DataError(f"{path}: cannot be written ({error.strerror or error}).") from error


def replace_content(content: bytes, path: Path, partial: Path) -> None:
    """Write to `partial`, flush it to the disk, and rename it. After any crash, `path` is either old or whole."""
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def digest(value: object) -> str:
    """Return the SHA-256 of a value's `ascii` form."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()
