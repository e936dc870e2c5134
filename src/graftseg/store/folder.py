"""Reading a model folder. Every file is checked against its checksum before it is used."""

import hashlib
import json
import mmap
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from graftseg.config.base import Frozen
from graftseg.runtime.errors import GraftsegError, ModelError
from graftseg.runtime.files import regular
from graftseg.store.migration import NewerFormatError, checked_format, migrate_record
from graftseg.store.records import Expert, File, Manifest

MANIFEST = "model.json"
# Without `trackfd`, each map would keep a file descriptor, of which a process may have only 256.
_READ_ONLY: dict[str, Any] = {"access": mmap.ACCESS_READ} | ({"trackfd": False} if os.name == "posix" else {})


@dataclass(frozen=True)
class Snapshot:
    """A model as it was when it was opened. Experts that are added later do not change it.

    `held` has the content of files that the folder may lack: new ones before a commit, or ones deleted since.
    """

    folder: Path
    manifest: Manifest
    experts: tuple[Expert, ...]
    held: Mapping[str, bytes | mmap.mmap] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def open(cls, folder: Path, earlier: Snapshot | None = None) -> Snapshot:
        """Read the model's records, or return `earlier` if the model has not changed since that was opened."""
        if not is_model(folder):
            raise ModelError(f"{folder}: no model here (it has no {MANIFEST}). `graftseg learn` makes one.")
        listed = _read(folder / MANIFEST)
        manifest = _parse(Manifest, checked_format, listed, folder / MANIFEST)
        if earlier and earlier.manifest == manifest:
            return earlier
        experts = (
            _parse(Expert, migrate_record, _verified(folder, file), folder / file.path) for file in manifest.experts
        )
        try:
            return cls(folder, manifest, tuple(experts))
        except ModelError:
            if _read(folder / MANIFEST) == listed:
                raise
            return cls.open(folder)  # a writer removed a record meanwhile

    def read(self, file: File) -> bytes:
        """Return a file's content, after checking its checksum."""
        held = self.held.get(file.path)
        try:
            return held if isinstance(held, bytes) else _verified(self.folder, file)
        except ModelError:
            if held is None or (self.folder / file.path).exists():
                raise
            return _verified(self.folder, file, held[:])

    def expert(self, name: str) -> Expert:
        """Return the expert of this name, whatever its case."""
        for expert in self.experts:
            if expert.name.casefold() == name.casefold():
                return expert
        known = ", ".join(expert.name for expert in self.experts) or "none yet"
        raise GraftsegError(f"{self.folder} has no expert '{name}'. Its experts: {known}.")

    def family(self, name: str) -> tuple[Expert, ...]:
        """Return the family's experts, oldest first."""
        return tuple(expert for expert in self.experts if expert.family == name)


@contextmanager
def open_for_reading(folder: Path, earlier: Snapshot | None = None) -> Iterator[Snapshot]:
    """Open a snapshot that stays readable inside the `with` block, even if `forget` deletes its files meanwhile.

    Each file is mapped into memory, which costs nothing until it is read.
    """
    while True:
        with ExitStack() as stack:
            model, held = Snapshot.open(folder, earlier), {}
            for file in {file for expert in model.experts for file in expert.files}:
                with suppress(OSError, ValueError), regular(folder / file.path).open("rb") as opened:
                    held[file.path] = stack.enter_context(mmap.mmap(opened.fileno(), 0, **_READ_ONLY))
            # If the manifest differs now, a writer has changed the model meanwhile.
            if Snapshot.open(folder, model).manifest == model.manifest:
                yield replace(model, held=held)
                return


def is_model(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def _read(path: Path) -> bytes:
    try:
        return regular(path).read_bytes()
    except OSError as error:
        raise ModelError(f"{path}: cannot be read ({error.strerror}). Copy the whole model again.") from error


def _verified(folder: Path, file: File, content: bytes | None = None) -> bytes:
    content = content or _read(folder / file.path)
    if hashlib.sha256(content).hexdigest() != file.sha256:
        raise ModelError(f"{folder / file.path}: changed or cut short since it was stored. Restore it from a copy.")
    return content


def _parse[Record: Frozen](kind: type[Record], migrate: Callable[[Any], Any], content: bytes, path: Path) -> Record:
    try:
        return kind.model_validate(migrate(json.loads(content)))
    except NewerFormatError as error:
        raise ModelError(f"{path}: {error}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise ModelError(f"{path}: damaged, or not graftseg's. Restore it from a copy.") from error
