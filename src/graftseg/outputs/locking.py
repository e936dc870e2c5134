"""One `predict` at a time in an output folder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from graftseg.outputs.manifest import writing_to
from graftseg.runtime.errors import GraftsegError

LOCK = ".manifest.lock"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system releases the lock of a run that is killed. A run that writes nothing leaves no folder behind."""
    with ExitStack() as undo:
        with writing_to(folder):
            for path in reversed([path for path in (folder, *folder.parents) if not path.exists()]):
                undo.callback(_remove, path)
            folder.mkdir(parents=True, exist_ok=True)
            try:
                undo.enter_context(FileLock(folder / LOCK, timeout=0))
            except Timeout as error:
                raise GraftsegError(
                    f"{folder}: another `predict` is writing here. Wait for it to end, or choose another --out."
                ) from error
        undo.callback(_remove, folder / LOCK)  # while it is held; filelock retries on an unlinked file
        yield


def _remove(path: Path) -> None:
    with suppress(OSError):
        (path.rmdir if path.is_dir() else path.unlink)()
