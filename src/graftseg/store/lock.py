"""The lock that gives a folder one writer at a time. Model folders and output folders both use it."""

import os
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout


class FolderLock:
    """A lock on the file at `path`. `busy` is the error to raise if another command holds it.

    The system releases the lock of a process that is killed. It locks a file and not its path, so the lock is also
    lost if that file is removed or its folder is moved.
    """

    def __init__(self, path: Path, busy: Exception) -> None:
        self._path, self._busy = path, busy
        self._lock = FileLock(path, timeout=0)
        self._file: os.stat_result | None = None
        self._new_folders = [folder for folder in path.parents if not folder.exists()]

    @property
    def is_held(self) -> bool:
        """Whether the file at the path is still the one that was locked."""
        with suppress(OSError):
            return self._file is not None and os.path.samestat(self._file, self._path.stat())
        return False

    def acquire(self) -> None:
        """Create the folder and take the lock, or take it again if it was lost."""
        if self.is_held:
            return
        self._file = None
        self._lock.release()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout as error:
            raise self._busy from error
        self._file = self._path.stat()

    def close(self) -> None:
        """Release the lock, and remove the folders that it created if they are still empty."""
        if self.is_held:
            with suppress(OSError):
                self._path.unlink()  # before the release; filelock retries if it has locked an unlinked file
        self._lock.release()
        for folder in self._new_folders:
            with suppress(OSError):
                folder.rmdir()
