"""The check that comes before a user's file is opened."""

import contextlib
import errno
import hashlib
import os
import secrets
import stat
from collections.abc import Callable
from pathlib import Path

from graftseg.runtime.errors import DataError


def regular(path: Path) -> Path:
    """The same path, or an OSError if it is a pipe, a socket or a device, where reading might never end."""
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


def write_whole(content: bytes, path: Path) -> None:
    """Whatever is killed or fills up, `path` has its old content or all of the new."""
    partial = path.with_name(f".{secrets.token_hex(8)}{PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise DataError(f"{path}: cannot be written ({error.strerror or error}).") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def file_sha256(path: Path) -> str:
    with regular(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
