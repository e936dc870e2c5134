"""Reading a model folder. Every file is checked against its checksum before it is used."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from graftseg.config.base import Frozen
from graftseg.runtime.errors import GraftsegError, ModelError
from graftseg.runtime.files import regular
from graftseg.store.records import FORMAT, Expert, File, Manifest

MANIFEST = "model.json"


@dataclass(frozen=True)
class Snapshot:
    """A model as it stood when it was opened. Later experts do not disturb it."""

    folder: Path
    manifest: Manifest
    experts: tuple[Expert, ...]

    @classmethod
    def open(cls, folder: Path, earlier: Snapshot | None = None) -> Snapshot:
        """`earlier` is kept if the model has not changed since."""
        if not is_model(folder):
            raise ModelError(f"{folder}: no model here (it has no {MANIFEST}). `graftseg learn` makes one.")
        manifest = _parse(Manifest, _read(folder / MANIFEST), folder / MANIFEST)
        if earlier and earlier.manifest == manifest:
            return earlier
        experts = (_parse(Expert, _verified(folder, file), folder / file.path) for file in manifest.experts)
        return cls(folder, manifest, tuple(experts))

    def read(self, file: File) -> bytes:
        return _verified(self.folder, file)

    def expert(self, name: str) -> Expert:
        for expert in self.experts:
            if expert.name.casefold() == name.casefold():
                return expert
        known = ", ".join(expert.name for expert in self.experts) or "none yet"
        raise GraftsegError(f"{self.folder} has no expert '{name}'. Its experts: {known}.")

    def family(self, name: str) -> tuple[Expert, ...]:
        """The family's experts, oldest first."""
        return tuple(expert for expert in self.experts if expert.family == name)


def is_model(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def _read(path: Path) -> bytes:
    try:
        return regular(path).read_bytes()
    except OSError as error:
        raise ModelError(f"{path}: cannot be read ({error.strerror}). Copy the whole model again.") from error


def _verified(folder: Path, file: File) -> bytes:
    content = _read(folder / file.path)
    if hashlib.sha256(content).hexdigest() != file.sha256:
        raise ModelError(f"{folder / file.path}: changed or cut short since it was stored. Restore it from a copy.")
    return content


def _parse[Record: Frozen](kind: type[Record], content: bytes, path: Path) -> Record:
    try:
        fields = json.loads(content)
        if fields["format"] > FORMAT:
            raise ModelError(
                f"{path}: format {fields['format']} is newer than this release reads ({FORMAT}). Upgrade graftseg."
            )
        return kind.model_validate(fields)
    except (ValueError, KeyError, TypeError) as error:
        raise ModelError(f"{path}: damaged, or not graftseg's. Restore it from a copy.") from error
