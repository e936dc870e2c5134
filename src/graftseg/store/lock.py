"""The lock that gives a model folder one writer at a time."""

import os
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from graftseg.runtime.errors import ModelError


class FolderLock:
    """The system locks a file, not its path. So the lock is lost if that file is removed or its folder is moved."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / ".lock"
        self._lock = FileLock(self._path, timeout=0)
        self._file: os.stat_result | None = None

    @property
    def is_held(self) -> bool:
        """Whether the file at the path is still the one that was locked."""
        with suppress(OSError):
            return self._file is not None and os.path.samestat(self._file, self._path.stat())
        return False

    def acquire(self) -> None:
        """Take it, or take it again if it was lost."""
        if self.is_held:
            return
        self.release()
        try:
            self._lock.acquire()
        except Timeout as error:
            raise ModelError(f"{self._folder}: another command is changing this model. Wait for it to end.") from error
        self._file = self._path.stat()

    def release(self) -> None:
        if self.is_held:
            with suppress(OSError):
                self._path.unlink()  # while it is held; filelock retries on an unlinked file
        self._file = None
        self._lock.release()
