"""Adding an expert. New files go in first, and one rename of the manifest makes them part of the model."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from graftseg.errors import ModelError
from graftseg.store.folder import MANIFEST, Snapshot, is_model
from graftseg.store.records import FILE_PATTERN, Expert, File, Manifest

_LOCK, _PARTIAL = ".lock", ".partial"
_SHELVES = ("experts", "backbones")


class Writer:
    """Holds new files in memory until `commit`. `model` is what the folder held when the lock was taken."""

    def __init__(self, model: Snapshot) -> None:
        self.model = model
        self._staged: dict[str, bytes] = {}

    def stage(self, shelf: Literal["experts", "backbones"], name: str, ending: str, content: bytes) -> File:
        digest = hashlib.sha256(content).hexdigest()
        slug = re.sub(r"[^a-z0-9_]+", "-", name.lower())[:48].strip("-") or "unnamed"
        file = File(path=f"{shelf}/{slug}-{digest[:12]}{ending}", sha256=digest, size=len(content))
        self._staged[file.path] = content
        return file

    def commit(self, expert: Expert) -> None:
        record = self.stage("experts", expert.name, ".json", expert.model_dump_json(indent=1).encode())
        manifest = Manifest(experts=(*self.model.manifest.experts, record))
        folder = self.model.folder
        try:
            if not is_model(folder):
                _write(folder, MANIFEST, Manifest().model_dump_json().encode())
            for path, content in self._staged.items():
                _write(folder, path, content)
            _write(folder, MANIFEST, manifest.model_dump_json(indent=1).encode())
        except OSError as error:
            raise ModelError(
                f"{folder}: the expert could not be written ({error.strerror}). The model is as it was."
            ) from error


@contextmanager
def writing(folder: Path) -> Iterator[Writer]:
    """Be the model's one writer. Whatever does not get committed is removed again."""
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    lock = FileLock(folder / _LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _refuse_foreign(folder)
        lock.acquire()
    except Timeout as error:
        raise ModelError(f"{folder}: another command is changing this model. Wait for it to end.") from error
    except OSError as error:
        raise ModelError(f"{folder}: a model cannot be written here ({error.strerror}).") from error
    try:
        yield Writer(_current(folder))
    finally:
        with suppress(OSError, ModelError):
            _sweep(_current(folder))
        with suppress(OSError):
            (folder / _LOCK).unlink()  # while it is held; filelock retries on an unlinked file
        lock.release()
        for path in created:
            with suppress(OSError):
                path.rmdir()


def _current(folder: Path) -> Snapshot:
    return Snapshot.open(folder) if is_model(folder) else Snapshot(folder, Manifest(), ())


def _refuse_foreign(folder: Path) -> None:
    foreign = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    if foreign and not is_model(folder):
        raise ModelError(
            f"{folder}: not a model, and not empty (it holds {foreign[0]}, and no {MANIFEST}). "
            "Name a model or a new folder first, then the data."
        )


def _write(folder: Path, path: str, content: bytes) -> None:
    """Whole or not at all, and on the disk before it returns, so that a power cut keeps the order."""
    target = folder / path
    target.parent.mkdir(exist_ok=True)
    with (folder / _PARTIAL).open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    (folder / _PARTIAL).replace(target)
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder
        descriptor = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _sweep(model: Snapshot) -> None:
    """Remove what a failed or killed writer left: files of our naming that no expert uses."""
    used = {file.path for expert in model.experts for file in expert.files}
    used |= {file.path for file in model.manifest.experts}
    (model.folder / _PARTIAL).unlink(missing_ok=True)
    for shelf in _SHELVES:
        for path in model.folder.glob(f"{shelf}/*"):
            if re.match(FILE_PATTERN, name := f"{shelf}/{path.name}") and name not in used:
                path.unlink()
        with suppress(OSError):
            (model.folder / shelf).rmdir()
    if not model.experts:
        (model.folder / MANIFEST).unlink(missing_ok=True)
