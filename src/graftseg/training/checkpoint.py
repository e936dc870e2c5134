"""What an interrupted `learn` or `adapt` goes on from. It holds weights and no pixels, and lies outside the model."""

import hashlib
import io
import os
import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from graftseg.config.budget import Budget
from graftseg.config.plan import Plan
from graftseg.networks.cache import ModelCache
from graftseg.runtime.errors import TrainingError
from graftseg.runtime.files import PARTIAL, replace_content
from graftseg.runtime.progress import Progress
from graftseg.scans import Source, files_of

EVERY_S = 20.0


class Checkpoint:
    """One file for each model and expert's name, private to the user. `saved` is what it held for this very job."""

    def __init__(self, name: str, job: object, cache: ModelCache, progress: Progress) -> None:
        """`job` is all that decides the result, beside the model and the processor, with a `repr` that shows it."""
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        self.path = home / "graftseg" / f"{_digest((cache.model.folder.resolve(), name))[:32]}.pt"
        self._job, self._progress = (
            _digest((job, version("graftseg"), cache.model.manifest, cache.compute.device)),
            progress,
        )
        self.saved: dict[str, Any] = {}
        self._can_write = True
        with suppress(OSError, RuntimeError, EOFError, pickle.UnpicklingError):  # then training starts afresh
            found = torch.load(self.path, "cpu", weights_only=True)
            self.saved = found if found["job"] == self._job else {}

    @property
    def plan(self) -> Plan | None:
        """The interrupted run's. It depends on how many cases there was time to look at, so it may not come again."""
        return Plan.model_validate(self.saved["plan"]) if self.saved else None

    def resume(self, heads: list[str], budget: Budget, given: Budget) -> Budget:
        """The budget, with its clock set to where it stood. Reading the data again takes nothing from training.

        Where the `given` budget had no length, the one that the plan picked is all for training.
        """
        if self.saved.get("heads") != heads:
            self.saved = {}
            return budget if budget == given else replace(budget, minutes=(budget.minutes or 0) + budget.elapsed_s / 60)
        self._progress.say(f"Going on from step {self.saved['step']}, where this command was interrupted.")
        started = budget.started + budget.elapsed_s - self.saved["elapsed_s"]
        return replace(budget, started=started, minutes=self.saved["minutes"])

    def write(self, state: dict[str, Any]) -> None:
        try:
            if self._can_write:
                self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
                torch.save(state | {"job": self._job}, content := io.BytesIO())
                replace_content(content.getvalue(), self.path, self.path.with_suffix(PARTIAL))
        except OSError, RuntimeError:
            self._can_write = False
            self._progress.say(f"{self.path.parent} cannot be written to, so an interruption would lose the training.")

    @contextmanager
    def kept_if_interrupted(self) -> Iterator[None]:
        """It is kept after any other fault that can be mended, too: going on would only repeat a failed training."""
        try:
            yield
        except TrainingError:
            self._remove()
            raise
        self._remove()

    def _remove(self) -> None:
        for path in (self.path, self.path.with_suffix(PARTIAL)):
            with suppress(OSError):
                path.unlink()


def stamp(sources: Iterable[Source]) -> list[tuple[Path, int, int]]:
    """Each file's path, size and time. Its content would take as long to read as the training saves."""
    files = (path for source in sources for path in files_of(source) if path.exists())
    return [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in files]


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
