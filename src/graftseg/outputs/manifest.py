"""`manifest.json` records the outcome for each input of `predict`, and which files in the folder `predict` wrote."""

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
    """The volume of one structure in one frame. `frame` is None unless the scan is a time series."""

    structure: str
    label: int
    frame: int | None
    volume_ml: float
    """The volume that has the structure's label in the map."""
    whole_ml: float
    """The volume of the whole structure, with what is nested in it or overlaps it."""


class Outcome(Frozen):
    """What became of one input of `Model.predict_files`. Paths of outputs are relative to the manifest's folder.

    Attributes:
        input: The scan's path, as it was given.
        output: The mask's file, or the folder with a mask for each structure. It is None if there is no mask.
        status: "ok", "unrecognized" if no expert accepts the scan, or "error".
        review: The reasons why somebody should check the mask.
        experts: The experts that segmented the scan.
        labels: The structures' names, by label value.
        parents: The structure in which each nested structure lies.
        hosts: For a structure that may lie in any of several others, all of those.
        distances: The scan's distance from the experts, as in `Result`.
        message: Why there is no mask, or what else the user should know.
        sha256: The checksum of `output`.
        masks: Each structure's file, where `output` is a folder.
        colours: Each structure's display colour, as `#rrggbb`.
        volumes: The volume of each structure in each frame. It is empty for a 2D image.
        series: The number of a DICOM series.
        fingerprint: A digest of the release, the model, the options and the input.
        extras: The checksums of a preview and of a folder of probabilities, by their paths.
        input_sha256: A digest of the input's content.
        location_sha256: A digest of the input's absolute path.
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
        """Whether somebody has corrected the mask."""
        return EDITED in self.review

    @property
    def checksums(self) -> dict[str, str]:
        """The checksums of all that was written for this input, by path."""
        return ({self.output: self.sha256} if self.output and self.sha256 else {}) | self.extras


class JournalEntry(Frozen):
    """A line that says that an output is begun or finished. It saves rewriting the manifest for each scan."""

    name: str
    outcome: Outcome | None = None

    def append(self, folder: Path, rank: int) -> None:
        """Add this line to the process's own journal. A network file system can mix up appends to a shared one."""
        with writing_to(folder), (folder / f"{JOURNAL}{rank or ''}").open("a") as journal:
            journal.write(json.dumps(self.model_dump()) + "\n")
            journal.flush()
            os.fsync(journal.fileno())  # otherwise a power cut could leave an output that is in no record


class Manifest(Frozen):
    """The content of `manifest.json`.

    `cases` are the latest run's outcomes, and `earlier` are those of the masks that earlier runs left in the folder.
    `pending` names the outputs that a run has yet to finish, and `begun` those that it may have replaced already.
    """

    cases: tuple[Outcome, ...]
    earlier: tuple[Outcome, ...] = ()
    pending: tuple[str, ...] = ()
    begun: tuple[str, ...] = ()
    volumes_sha256: str | None = None

    @classmethod
    def read(cls, folder: Path) -> Manifest | None:
        """Read a folder's manifest, or return None if it has none. What a killed run finished counts as `earlier`."""
        try:
            manifest = cls.model_validate(json.loads(regular(folder / MANIFEST).read_bytes()))
        except OSError, ValueError:
            return None
        earlier, begun = {outcome.output: outcome for outcome in manifest.earlier}, set(manifest.begun)
        for entry in _journals(folder):
            if entry.outcome:
                earlier[entry.name] = entry.outcome
                begun -= {entry.name, *entry.outcome.extras}
            else:
                begun.add(entry.name)
        return manifest.replace(earlier=tuple(earlier.values()), begun=tuple(begun))

    @property
    def masks(self) -> dict[str, Outcome]:
        """The outcomes that have a mask, by its name."""
        return {outcome.output: outcome for outcome in (*self.earlier, *self.cases) if outcome.output}

    def write(self, folder: Path) -> None:
        """Write the manifest, and remove the journals that it makes redundant."""
        with writing_to(folder):
            write_atomically(json.dumps(self.model_dump(), indent=1).encode(), folder / MANIFEST)
            for journal in folder.glob(f"{JOURNAL}*"):
                journal.unlink()


def _journals(folder: Path) -> Iterator[JournalEntry]:
    for path in folder.glob(f"{JOURNAL}*"):
        with suppress(OSError, ValueError), regular(path).open("rb") as journal:  # the last line may be cut short
            yield from (JournalEntry.model_validate(json.loads(line)) for line in journal)


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Turn a failure to write the folder's records into an error that stops the whole run."""
    try:
        yield
    except (OSError, DataError) as error:
        cause = getattr(error.__cause__ or error, "strerror", error)
        raise GraftsegError(f"{folder}: cannot be written to ({cause}). Choose another --out.") from error
