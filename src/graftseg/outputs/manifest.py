"""`manifest.json`: what became of each input of a `predict`, and which files in its folder are ours."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from pydantic import Field

from graftseg.config.base import Frozen
from graftseg.inference.review import Review
from graftseg.runtime.errors import DataError, GraftsegError
from graftseg.runtime.files import regular, write_atomically
from graftseg.scans import stem

MANIFEST = "manifest.json"
JOURNAL = ".manifest.journal"
EDITED = Review(reason="edited")


class Volume(Frozen):
    """`volume_ml` is what has the label in the map. `whole_ml` adds what is nested in it, or took its voxels."""

    structure: str
    label: int
    frame: int | None
    volume_ml: float
    whole_ml: float


class Outcome(Frozen):
    """`output` is relative to the manifest's folder, and `sha256` is its checksum. The rest is as in `Result`.

    Where `output` is a folder, `masks` has each structure's file in it, relative to the manifest's folder too.
    `series` is the number of a DICOM series. `fingerprint` sums up the release, model, options and input.
    `extras` has the checksums of a preview and of a folder of probabilities, by their paths.
    `input_sha256` and `location_sha256` tell whose output it is: digests of the input's content, and of where it lay.
    """

    input: str
    output: str | None = None
    status: Literal["ok", "unrecognized", "error"]
    review: tuple[Review, ...] = ()
    experts: tuple[str, ...] = ()
    labels: dict[int, str] = Field(default_factory=dict)
    parents: dict[str, str] = Field(default_factory=dict)
    hosts: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    distances: dict[str, float] = Field(default_factory=dict)
    message: str | None = None
    sha256: str | None = None
    masks: dict[str, str] = Field(default_factory=dict)
    colours: dict[str, str] = Field(default_factory=dict)
    volumes: tuple[Volume, ...] = ()
    series: int | None = None
    fingerprint: str | None = None
    extras: dict[str, str] = Field(default_factory=dict)
    input_sha256: str | None = None
    location_sha256: str | None = None

    @property
    def name(self) -> str:
        """The output's name without its ending, which the input's outputs share in all formats."""
        return (self.output or "") if self.masks else stem(Path(self.output or ""))

    @property
    def is_edited(self) -> bool:
        return EDITED in self.review

    @property
    def checksums(self) -> dict[str, str]:
        """Of all that was written for this input."""
        return ({self.output: self.sha256} if self.output and self.sha256 else {}) | self.extras


class Step(Frozen):
    """A line of the journal, which spares rewriting the manifest for each scan: an output is begun, or finished."""

    name: str
    outcome: Outcome | None = None

    def append(self, folder: Path, member: int) -> None:
        """Each member of a team has its own journal, since a network file system can mix up what they append."""
        with writing_to(folder), (folder / f"{JOURNAL}{member or ''}").open("a") as journal:
            journal.write(json.dumps(self.model_dump()) + "\n")
            journal.flush()
            os.fsync(journal.fileno())  # else a power cut could leave an output that is on no record


class Manifest(Frozen):
    """`cases` are the latest run's, and `earlier` the masks that runs before it left in the folder.

    `pending` names the outputs that a run has yet to finish, and `begun` those that it may have replaced already.
    """

    cases: tuple[Outcome, ...]
    earlier: tuple[Outcome, ...] = ()
    pending: tuple[str, ...] = ()
    begun: tuple[str, ...] = ()
    volumes_sha256: str | None = None

    @classmethod
    def read(cls, folder: Path) -> Manifest | None:
        """None unless `predict` has written to this folder. What a killed run had finished counts as `earlier`."""
        try:
            manifest = cls.model_validate(json.loads(regular(folder / MANIFEST).read_bytes()))
        except OSError, ValueError:
            return None
        earlier, begun = {outcome.output: outcome for outcome in manifest.earlier}, set(manifest.begun)
        for step in _journals(folder):
            if step.outcome:
                earlier[step.name] = step.outcome
                begun -= {step.name, *step.outcome.extras}
            else:
                begun.add(step.name)
        return manifest.replace(earlier=tuple(earlier.values()), begun=tuple(begun))

    @property
    def masks(self) -> dict[str, Outcome]:
        return {outcome.output: outcome for outcome in (*self.earlier, *self.cases) if outcome.output}

    def write(self, folder: Path) -> None:
        with writing_to(folder):
            write_atomically(json.dumps(self.model_dump(), indent=1).encode(), folder / MANIFEST)
            for journal in folder.glob(f"{JOURNAL}*"):
                journal.unlink()


def _journals(folder: Path) -> Iterator[Step]:
    for path in folder.glob(f"{JOURNAL}*"):
        with suppress(OSError, ValueError), regular(path).open("rb") as journal:  # the last line may be cut short
            yield from (Step.model_validate(json.loads(line)) for line in journal)


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """A failure to keep the records in the output folder stops the whole run."""
    try:
        yield
    except (OSError, DataError) as error:
        cause = getattr(error.__cause__ or error, "strerror", error)
        raise GraftsegError(f"{folder}: cannot be written to ({cause}). Choose another --out.") from error
