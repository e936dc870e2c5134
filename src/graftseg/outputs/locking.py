"""The lock that allows one `predict` at a time in an output folder."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from graftseg.outputs.manifest import writing_to
from graftseg.runtime.errors import GraftsegError
from graftseg.store.lock import FolderLock


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create the output folder and hold its lock. A run that writes nothing leaves no folder behind."""
    busy = GraftsegError(f"{folder}: another `predict` is writing here. Wait for it to end, or choose another --out.")
    with closing(FolderLock(folder / ".manifest.lock", busy)) as lock:
        with writing_to(folder):
            lock.acquire()
        yield
