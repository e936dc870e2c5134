"""Changing a model. New files go in first, and one rename of the manifest makes them part of the model."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from graftseg.runtime.errors import ModelError
from graftseg.runtime.files import PARTIAL, replace_content
from graftseg.store.folder import MANIFEST, Snapshot, is_model
from graftseg.store.lock import FolderLock
from graftseg.store.records import FORMAT, Expert, File, Manifest
from graftseg.store.unused import SHELVES, unused_files


class Writer:
    """Holds new files in memory until `commit`. `model` is what the folder held when the lock was taken."""

    def __init__(self, model: Snapshot, lock: FolderLock) -> None:
        self.model, self._lock = model, lock
        self._expected = model.manifest
        self._staged: dict[str, bytes] = {}

    def stage(self, shelf: Literal["experts", "backbones"], name: str, ending: str, content: bytes) -> File:
        digest = hashlib.sha256(content).hexdigest()
        slug = re.sub(r"[^a-z0-9_]+", "-", name.lower())[:48].strip("-") or "unnamed"
        file = File(path=f"{shelf}/{slug}-{digest[:12]}{ending}", sha256=digest, size=len(content))
        self._staged[file.path] = content
        return file

    def draft(self, *experts: Expert) -> Snapshot:
        """The model as it would be with these experts, for trying them before they are committed."""
        return replace(self.model, experts=(*self.model.experts, *experts), held=self._staged)

    def commit(self, *experts: Expert) -> None:
        """Add all of these, or none."""
        self._store((*self.model.experts, *experts))

    def keep_only(self, experts: Sequence[Expert]) -> list[Path]:
        """Make these the model's experts, and delete the others' files. Returns those that could not be deleted."""
        return self._store(experts)

    def _record(self, expert: Expert) -> File:
        for stored, file in zip(self.model.experts, self.model.manifest.experts, strict=True):
            if stored == expert:
                return file
        return self.stage(
            "experts", expert.name, ".json", expert.replace(format=FORMAT).model_dump_json(indent=1).encode()
        )

    def _store(self, experts: Sequence[Expert]) -> list[Path]:
        manifest, folder = Manifest(experts=tuple(map(self._record, experts))), self.model.folder
        try:
            self._check_unchanged()
            with self._undone_on_failure():
                if not is_model(folder):
                    _write(folder, MANIFEST, Manifest().model_dump_json().encode())
                for path, content in self._staged.items():
                    _write(folder, path, content)
                self._check_unchanged()
                _write(folder, MANIFEST, manifest.model_dump_json(indent=1).encode())
        except OSError as error:
            raise ModelError(
                f"{folder}: the change could not be written ({error.strerror}). The model is as it was."
            ) from error
        self._expected = manifest
        if not self._lock.is_held:  # the path may lead to another model by now
            return []
        undeleted = _delete(unused_files(self.model, Snapshot(folder, manifest, tuple(experts))), folder)
        if not experts and not any((folder / shelf).exists() for shelf in SHELVES):
            undeleted += _delete([folder / MANIFEST], folder)
        return undeleted

    def _check_unchanged(self) -> None:
        """Training takes long enough for someone to move the folder, replace it, or remove its lock."""
        folder = self.model.folder
        if folder.is_dir():
            _refuse_foreign(folder)
            self._lock.acquire()
        if not self._is_unchanged():
            raise ModelError(
                f"{folder}: the model was moved, replaced or changed while this command ran, so nothing was stored. "
                "Run the command again."
            )

    def _is_unchanged(self) -> bool:
        return self._lock.is_held and _current(self.model.folder).manifest.experts == self._expected.experts

    @contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        """Only files that were not there before are removed, and only while `model.json` cannot list them."""
        folder = self.model.folder
        new = [folder / name for name in (*reversed(self._staged), MANIFEST) if not os.path.lexists(folder / name)]
        try:
            yield
        except BaseException:
            with suppress(OSError, ModelError):
                if self._is_unchanged():
                    _delete(new, folder)
            raise


@contextmanager
def writing(folder: Path) -> Iterator[Writer]:
    """Be the model's one writer. Without a commit, the folder stays as it was."""
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    lock = FolderLock(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _refuse_foreign(folder)
        lock.acquire()
    except OSError as error:
        raise ModelError(f"{folder}: a model cannot be written here ({error.strerror}).") from error
    try:
        yield Writer(_current(folder), lock)
    finally:
        lock.release()
        for path in created:
            with suppress(OSError):
                path.rmdir()


def preview_writer(folder: Path) -> Writer:
    """Return a writer for a dry run, which can stage files. It takes no lock, and creates no folder."""
    return Writer(_current(folder), FolderLock(folder))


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
    replace_content(content, target, folder / PARTIAL)
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder
        descriptor = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _delete(files: Iterable[Path], folder: Path) -> list[Path]:
    """These files, and any shelf that is then empty. Returns the files that stay."""
    undeleted = []
    for path in files:
        try:
            path.unlink(missing_ok=True)
        except OSError:
            undeleted.append(path)
    for shelf in SHELVES:
        with suppress(OSError):
            (folder / shelf).rmdir()
    return undeleted
