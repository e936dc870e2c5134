"""The record of one `predict` in its folder, kept so that a run that is killed loses only the scan in hand."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress

from graftseg.errors import DataError, GraftsegError
from graftseg.inference.manifest import MANIFEST, Manifest, Outcome, Step
from graftseg.inference.outputs import Outputs
from graftseg.inference.volumes import VOLUMES, volumes_csv
from graftseg.scans.writing import PARTIAL, write_whole


class Ledger:
    """Outputs go by their names in the folder. `before` is what earlier runs recorded there."""

    def __init__(self, outputs: Outputs) -> None:
        self.outputs, self.before = outputs, Manifest.read(outputs.folder)
        before = self.before or Manifest(cases=())
        self.cases: list[Outcome] = []
        self._earlier, self._begun, self._volumes_sha256 = before.masks, set(before.begun), before.volumes_sha256
        self._pending: dict[str, None] = {}

    def may_replace(self, name: str) -> bool:
        """Only what `predict` itself wrote, and not once somebody has corrected it."""
        if not self._exists(name) or name in self._begun:
            return True
        if name == MANIFEST:
            return self.before is not None
        earlier = self._earlier.get(name)
        recorded = self._volumes_sha256 if name == VOLUMES else earlier and earlier.sha256
        return recorded is not None and self.outputs.checksum(name) == recorded

    def finished(self, name: str, fingerprint: str | None) -> Outcome | None:
        """The outcome of an earlier run that did the very same work, if its output is still there."""
        earlier = self._earlier.get(name)
        is_there = name not in self._begun and self._exists(name)
        return earlier if earlier and fingerprint and earlier.fingerprint == fingerprint and is_there else None

    def open(self, names: Iterable[str]) -> None:
        self._pending = dict.fromkeys(names)
        for partial in self.outputs.folder.glob(f".*{PARTIAL}") if self._begun else ():
            with suppress(OSError):
                (shutil.rmtree if partial.is_dir() else os.unlink)(partial)
        self._write()

    def begin(self, name: str) -> None:
        """From here on the output is ours, in whichever state a kill leaves it."""
        if not self.may_replace(name):
            raise DataError(f"{self.outputs.folder / name}: changed while `predict` ran, so it is kept. Move it away.")
        self._begun.add(name)
        Step(name=name).append(self.outputs.folder)

    def finish(self, name: str, outcome: Outcome) -> None:
        if outcome.output is None and self._exists(name) and self.may_replace(name):
            self.outputs.remove(name)  # it would pass for this run's
        Step(name=name, outcome=outcome).append(self.outputs.folder)
        self.cases.append(outcome)
        self._earlier.pop(name, None)
        self._begun.discard(name)
        del self._pending[name]

    def close(self) -> None:
        folder = self.outputs.folder
        self._earlier = {name: outcome for name, outcome in self._earlier.items() if self._exists(name)}
        content, was_begun = volumes_csv([*self.cases, *self._earlier.values()]), VOLUMES in self._begun
        try:
            self.begin(VOLUMES)
            if content:
                write_whole(content, folder / VOLUMES)
            else:
                self.outputs.remove(VOLUMES)
            self._volumes_sha256 = self.outputs.checksum(VOLUMES) if content else None
            self._begun.discard(VOLUMES)
        except DataError as error:
            if not was_begun:  # it is as it was, and whoever has it open may yet save it
                self._begun.discard(VOLUMES)
            raise GraftsegError(f"{error} The masks are kept: close it, or make room, and run again.") from error
        finally:
            self._write()

    def _exists(self, name: str) -> bool:
        return os.path.exists(self.outputs.folder / name)  # noqa: PTH110 (never raises)

    def _write(self) -> None:
        Manifest(
            cases=tuple(self.cases),
            earlier=tuple(self._earlier.values()),
            pending=tuple(self._pending),
            begun=tuple(sorted(self._begun)),
            volumes_sha256=self._volumes_sha256,
        ).write(self.outputs.folder)
