"""The state of one `predict` in its output folder. It is journalled, so a killed run loses only the current scan."""

import itertools
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from graftseg.datasets.predictions import PREVIEWS, REPLACED
from graftseg.outputs.files import Outputs
from graftseg.outputs.manifest import MANIFEST, JournalEntry, Manifest, Outcome, writing_to
from graftseg.outputs.volumes import VOLUMES, volumes_csv
from graftseg.runtime.errors import DataError, GraftsegError
from graftseg.runtime.files import PARTIAL, write_atomically


class BatchState:
    """Which outputs are finished, begun and pending, by their names in the folder.

    `cases` are this run's outcomes. `earlier` are those of earlier runs that this one has not reached. Under torchrun,
    each process has a copy of rank 0's state, with its own `rank`.
    """

    def __init__(self, outputs: Outputs) -> None:
        before = Manifest.read(outputs.folder)
        self.outputs, self.has_manifest, self.rank = outputs, before is not None, 0
        before = before or Manifest(cases=())
        self.cases: list[Outcome] = []
        self.earlier, self._begun, self._volumes_sha256 = before.masks, set(before.begun), before.volumes_sha256
        self._checksums = {pair for each in self.earlier.values() for pair in each.checksums.items()}
        self._checksums -= {(each.output, each.sha256) for each in self.earlier.values() if each.is_edited}
        self._checksums |= {(VOLUMES, before.volumes_sha256)} if before.volumes_sha256 else set()
        self._pending: dict[str, None] = {}

    def may_replace(self, name: str) -> bool:
        """Return whether a name is free, or holds what `predict` wrote and nobody has corrected since."""
        if not self._exists(name) or name in self._begun:
            return True
        if name == MANIFEST:
            return self.has_manifest
        return (name, self._checksum(name)) in self._checksums

    def is_edited(self, outcome: Outcome) -> bool:
        """Return whether somebody has corrected this outcome's mask. Such a mask is kept until they remove it."""
        name = outcome.output
        if not name or not self._exists(name) or name in self._begun:
            return False
        return outcome.is_edited or self._checksum(name) not in (outcome.sha256, None)

    def corrected(self, name: str) -> Outcome | None:
        """Return the earlier outcome under this name, if somebody has corrected its mask."""
        earlier = self.earlier.get(name)
        return earlier if earlier and self.is_edited(earlier) else None

    def finished(self, asked: Sequence[str], fingerprint: str | None) -> Outcome | None:
        """Return the outcome of an earlier run that did the same work, if the outputs that are `asked` still exist."""
        name, *extras = asked
        earlier = self.earlier.get(name)
        if not (earlier and fingerprint and earlier.fingerprint == fingerprint):
            return None
        is_there = self._begun.isdisjoint(earlier.checksums) and self._exists(name)
        missing = set(extras) - self._own_extras(earlier)
        return earlier if is_there and not any(map(self.may_replace, missing)) else None

    def _own_extras(self, outcome: Outcome) -> set[str]:
        """Return the extras that are still this outcome's. A scan's masks in several formats share their names."""
        return {name for name, sha256 in outcome.extras.items() if self._checksum(name) == sha256}

    def open(self, names: Iterable[str]) -> None:
        """Record these outputs as pending, and remove the partial files of a run that was killed."""
        self._pending = dict.fromkeys(names)
        folders = (self.outputs.folder, self.outputs.folder / PREVIEWS) if self._begun else ()
        for partial in (path for folder in folders for path in folder.glob(f".*{PARTIAL}")):
            with suppress(OSError):
                (shutil.rmtree if partial.is_dir() else os.unlink)(partial)
        self._write()

    def set_aside(self, outcomes: Sequence[Outcome]) -> str:
        """Move these earlier outputs into a new folder with a manifest of their own, and return its name."""
        folder = self.outputs.folder
        aside = next(name for number in itertools.count(1) if not self._exists(name := f"{REPLACED}/{number}"))
        Manifest(cases=tuple(outcomes)).write(folder / aside)
        with writing_to(folder):
            for outcome in outcomes:
                for name in filter(self._exists, (str(outcome.output), *self._own_extras(outcome))):
                    (folder / aside / name).parent.mkdir(exist_ok=True)
                    (folder / name).rename(folder / aside / name)
                del self.earlier[str(outcome.output)]
        return aside

    def begin(self, name: str) -> None:
        """Record that an output is being written, so that the next run may replace whatever a kill leaves of it."""
        if not self.may_replace(name):
            raise DataError(f"{self.outputs.folder / name}: changed while `predict` ran, so it is kept. Move it away.")
        self._begun.add(name)
        JournalEntry(name=name).append(self.outputs.folder, self.rank)

    def finish(self, names: Sequence[str], outcome: Outcome) -> None:
        """Journal an input's outcome, and remove its stale outputs. `names` are all that it may have, mask first."""
        earlier = self.earlier.get(names[0])
        for name in {names[0], *(self._own_extras(earlier) if earlier else ()), *self._begun.intersection(names)}:
            if name not in outcome.checksums and self._exists(name) and self.may_replace(name):
                self.outputs.remove(name)  # it would be mistaken for this run's
        JournalEntry(name=names[0], outcome=outcome).append(self.outputs.folder, self.rank)
        self.note(names, outcome)

    def note(self, names: Sequence[str], outcome: Outcome) -> None:
        """Count an input as finished, whichever process did the work."""
        self.cases.append(outcome)
        self.earlier.pop(names[0], None)
        self._begun.difference_update(names)
        self._pending.pop(names[0], None)

    def update_edited(self, update: Callable[[Outcome], Outcome]) -> None:
        """Apply `update` to each outcome whose mask somebody has corrected, whether of this run or an earlier one."""
        self.cases = [update(each) if self.is_edited(each) else each for each in self.cases]
        self.earlier = {name: update(each) if self.is_edited(each) else each for name, each in self.earlier.items()}

    def close(self) -> None:
        """Write `volumes.csv` and the manifest."""
        folder = self.outputs.folder
        self.earlier = {name: outcome for name, outcome in self.earlier.items() if self._exists(name)}
        content, was_begun = volumes_csv([*self.cases, *self.earlier.values()]), VOLUMES in self._begun
        try:
            self.begin(VOLUMES)
            if content:
                write_atomically(content, folder / VOLUMES)
            else:
                self.outputs.remove(VOLUMES)
            self._volumes_sha256 = self.outputs.checksum(VOLUMES) if content else None
            self._begun.discard(VOLUMES)
        except DataError as error:
            if not was_begun:  # the file is unchanged, and whoever has it open may yet save it
                self._begun.discard(VOLUMES)
            raise GraftsegError(f"{error} The masks are kept: close it, or make room, and run again.") from error
        finally:
            self._write()

    def _exists(self, name: str) -> bool:
        return os.path.exists(self.outputs.folder / name)  # noqa: PTH110 (never raises)

    def _checksum(self, name: str) -> str | None:
        """Return an output's checksum, or None if it is missing or cannot be read."""
        try:
            return self.outputs.checksum(name)
        except OSError:
            return None

    def _write(self) -> None:
        Manifest(
            cases=tuple(self.cases),
            earlier=tuple(self.earlier.values()),
            pending=tuple(self._pending),
            begun=tuple(sorted(self._begun)),
            volumes_sha256=self._volumes_sha256,
        ).write(self.outputs.folder)
