"""The check that comes before a user's file is opened."""

import errno
import stat
from pathlib import Path


def regular(path: Path) -> Path:
    """The same path, or an OSError if it is a pipe, a socket or a device, where reading might never end."""
    mode = path.stat().st_mode
    if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):  # opening a folder gives an error of its own
        raise OSError(errno.EINVAL, "not a regular file", str(path))
    return path
