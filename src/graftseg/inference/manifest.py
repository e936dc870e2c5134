"""`manifest.json`: what became of each input of a `predict`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import Field

from graftseg.errors import GraftsegError
from graftseg.recipes import Frozen

MANIFEST = "manifest.json"


class Outcome(Frozen):
    """`output` is relative to the manifest's folder. The other fields are those of `Result`."""

    input: str
    output: str | None = None
    status: Literal["ok", "unrecognized", "error"]
    experts: tuple[str, ...] = ()
    labels: dict[int, str] = Field(default_factory=dict)
    parents: dict[str, str] = Field(default_factory=dict)
    distances: dict[str, float] = Field(default_factory=dict)
    message: str | None = None


def write_manifest(folder: Path, outcomes: Sequence[Outcome]) -> None:
    partial = folder / f".{MANIFEST}.partial"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        partial.write_text(json.dumps({"cases": [outcome.model_dump() for outcome in outcomes]}, indent=1))
        partial.replace(folder / MANIFEST)
    except OSError as error:
        raise GraftsegError(f"{folder}: cannot be written to ({error.strerror}). Choose another --out.") from error


def read_manifest(folder: Path) -> list[Outcome] | None:
    """None unless `predict` has written to this folder."""
    try:
        return [Outcome.model_validate(case) for case in json.loads((folder / MANIFEST).read_bytes())["cases"]]
    except (OSError, ValueError, KeyError, TypeError):
        return None
