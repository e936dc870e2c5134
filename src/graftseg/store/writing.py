"""Changing a model. New files are written first, and one rename of the manifest makes them part of the model."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from graftseg.runtime.errors import ModelError
from graftseg.runtime.files import PARTIAL, replace_content
from graftseg.store.folder import MANIFEST, Snapshot, is_model
from graftseg.store.lock import FolderLock
from graftseg.store.records import FORMAT, Expert, File, Manifest
from graftseg.store.unused import SUBFOLDERS, unused_files


class Writer:
    """A change to a model. New files stay in memory until `commit`, and `model` is the model before the change."""

    def __init__(self, folder: Path, lock: FolderLock) -> None:
        self.model, self._lock = _current(folder), lock
        self._expected = self.model.manifest
        self._staged: dict[str, bytes] = {}

    def stage(self, subfolder: Literal["experts", "backbones"], name: str, ending: str, content: bytes) -> File:
        """Add a file to the change, and return its entry. It is named after `name` and its checksum."""
        digest = hashlib.sha256(content).hexdigest()
        slug = re.sub(r"[^a-z0-9_]+", "-", name.lower())[:48].strip("-") or "unnamed"
        file = File(path=f"{subfolder}/{slug}-{digest[:12]}{ending}", sha256=digest, size=len(content))
        self._staged[file.path] = content
        return file

    def draft(self, *experts: Expert) -> Snapshot:
        """Return the model as it would be with these experts, so that they can be tried before they are committed."""
        return replace(self.model, experts=(*self.model.experts, *experts), held=self._staged)

    def commit(self, *experts: Expert) -> None:
        """Add all of these experts to the model, or none of them."""
        self.keep_only((*self.model.experts, *experts))

    def keep_only(self, experts: Sequence[Expert]) -> list[Path]:
        """Make these the model's experts, and delete the others' files. Return those that could not be deleted."""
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
        if not experts and not any((folder / subfolder).exists() for subfolder in SUBFOLDERS):
            undeleted += _delete([folder / MANIFEST], folder)
        return undeleted

    def _record(self, expert: Expert) -> File:
        """Return the file of an expert's record, which is staged if the record is new or has changed."""
        if expert in self.model.experts:
            return self.model.manifest.experts[self.model.experts.index(expert)]
        content = expert.replace(format=FORMAT).model_dump_json(indent=1).encode()
        return self.stage("experts", expert.name, ".json", content)

    def _check_unchanged(self) -> None:
        """Refuse to write if the folder was moved, replaced or changed. Training takes long enough for that."""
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
        """Remove the files that the block has added if it fails, unless `model.json` may list them already."""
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
    """Lock the model, and give its one writer. Without a commit, the folder stays as it was."""
    with closing(_lock_for(folder)) as lock:
        try:
            _refuse_foreign(folder)
            lock.acquire()
        except OSError as error:
            raise ModelError(f"{folder}: a model cannot be written here ({error.strerror}).") from error
        yield Writer(folder, lock)


def preview_writer(folder: Path) -> Writer:
    """Return a writer for a dry run, which can stage files. It takes no lock, and creates no folder."""
    return Writer(folder, _lock_for(folder))


def _lock_for(folder: Path) -> FolderLock:
    busy = ModelError(f"{folder}: another command is changing this model. Wait for it to end.")
    return FolderLock(folder / ".lock", busy)


def _current(folder: Path) -> Snapshot:
    return Snapshot.open(folder) if is_model(folder) else Snapshot(folder, Manifest(), ())


def _refuse_foreign(folder: Path) -> None:
    """Refuse a folder that holds other things than a model, such as the user's data."""
    if not is_model(folder) and (foreign := min(folder.glob("[!.]*"), default=None)):
        raise ModelError(
            f"{folder}: not a model, and not empty (it holds {foreign.name}, and no {MANIFEST}). "
            "Name a model or a new folder first, then the data."
        )


def _write(folder: Path, path: str, content: bytes) -> None:
    """Write a file atomically and flush it to the disk, so that a power cut keeps the order of the writes."""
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
    """Delete these files, and any subfolder that is then empty. Return the files that could not be deleted."""
    undeleted = []
    for path in files:
        try:
            path.unlink(missing_ok=True)
        except OSError:
            undeleted.append(path)
    for subfolder in SUBFOLDERS:
        with suppress(OSError):
            (folder / subfolder).rmdir()
    return undeleted
