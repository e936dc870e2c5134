"""`manifest.json`: what became of each input of a `predict`, and which files in its folder are ours."""

import json
from pathlib import Path
from typing import Literal

from pydantic import Field

from graftseg.errors import GraftsegError
from graftseg.recipes import Frozen

MANIFEST = "manifest.json"


class Outcome(Frozen):
    """`output` is relative to the manifest's folder, and `sha256` is its checksum. The rest is as in `Result`.

    Where `output` is a folder, `masks` has each structure's file in it, relative to the manifest's folder too.
    """

    input: str
    output: str | None = None
    status: Literal["ok", "unrecognized", "error"]
    experts: tuple[str, ...] = ()
    labels: dict[int, str] = Field(default_factory=dict)
    parents: dict[str, str] = Field(default_factory=dict)
    hosts: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    distances: dict[str, float] = Field(default_factory=dict)
    message: str | None = None
    sha256: str | None = None
    masks: dict[str, str] = Field(default_factory=dict)


class Manifest(Frozen):
    """`cases` are the latest run's, and `earlier` the masks that runs before it left in the folder.

    `pending` names the outputs of a run that is under way, or was killed.
    """

    cases: tuple[Outcome, ...]
    earlier: tuple[Outcome, ...] = ()
    pending: tuple[str, ...] = ()

    @classmethod
    def read(cls, folder: Path) -> "Manifest | None":
        """None unless `predict` has written to this folder."""
        try:
            return cls.model_validate(json.loads((folder / MANIFEST).read_bytes()))
        except (OSError, ValueError):
            return None

    @property
    def masks(self) -> dict[str, Outcome]:
        return {outcome.output: outcome for outcome in (*self.earlier, *self.cases) if outcome.output}

    def write(self, folder: Path) -> None:
        partial = folder / f".{MANIFEST}.partial"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            partial.write_text(json.dumps(self.model_dump(), indent=1))
            partial.replace(folder / MANIFEST)
        except OSError as error:
            raise GraftsegError(f"{folder}: cannot be written to ({error.strerror}). Choose another --out.") from error
