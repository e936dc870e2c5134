"""Saving and resuming a training run. A checkpoint holds weights and no pixels, and lies outside the model."""

import io
import math
import os
import pickle
import time
from collections.abc import Iterator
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
from graftseg.runtime.files import PARTIAL, digest, replace_content
from graftseg.runtime.progress import Progress
from graftseg.training.objective import Objective
from graftseg.training.optimizers import Optimizer
from graftseg.training.state import TrainingState
from graftseg.transforms.randomness import RunGenerator

EVERY_S = 20.0


class Checkpoint:
    """One file for each model and expert's name, private to the user. `saved` is its content, if it is this job's."""

    def __init__(self, name: str, job: object, cache: ModelCache, progress: Progress) -> None:
        """`job` is all that determines the result, besides the model and the device. Its `repr` must show all of it."""
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        self._path = home / "graftseg" / f"{digest((cache.model.folder.resolve(), name))[:32]}.pt"
        self._job = digest((job, version("graftseg"), cache.model.manifest, cache.compute.device))
        self._progress = replace(progress, callback=None)  # a distributed run pickles the checkpoint
        self.saved: dict[str, Any] = {}
        with suppress(OSError, RuntimeError, EOFError, pickle.UnpicklingError):  # then training starts afresh
            found = torch.load(self._path, "cpu", weights_only=True)
            self.saved = found if found["job"] == self._job else {}

    @property
    def plan(self) -> Plan | None:
        """The interrupted run's plan. A new one might differ, since it depends on how many cases were read in time."""
        return Plan.model_validate(self.saved["plan"]) if self.saved else None

    def resume(self, heads: list[str], budget: Budget, given: Budget) -> Budget:
        """Return the budget with its clock set to where it stood, so that reading again takes nothing from training.

        A run that had other `heads` is not resumed. A new run whose length the plan chose, since the `given` budget had
        none, gets all of that length for training.
        """
        self._heads = heads
        if self.saved.get("heads") != heads:
            self.saved = {}
            return budget if budget == given else replace(budget, minutes=(budget.minutes or 0) + budget.elapsed_s / 60)
        self._progress.say(f"Resuming from step {self.saved['state']['step']}, where this command was interrupted.")
        return replace(budget, started=time.monotonic() - self.saved["elapsed_s"], minutes=self.saved["minutes"])

    def restore(self, objective: Objective, optimizer: Optimizer, rng: RunGenerator) -> TrainingState:
        """Load what was saved into the arguments, and return the saved state. With nothing saved, return a new one."""
        self._due_s, saved = time.monotonic() + EVERY_S, self.saved
        if not saved:
            return TrainingState()
        objective.network.load(saved["weights"])
        objective.checkpointed.load_state_dict(saved["objective"])
        optimizer.restore(saved["optimizer"])
        rng.bit_generator.state = saved["rng"]
        rng.tensors.set_state(saved["torch_rng"])
        return TrainingState.model_validate(saved["state"])

    def save_if_due(
        self, objective: Objective, optimizer: Optimizer, rng: RunGenerator, state: TrainingState, budget: Budget
    ) -> None:
        """Save the run every `EVERY_S` seconds. If that fails, say so once, and let training continue."""
        if time.monotonic() < self._due_s:
            return
        self._due_s = time.monotonic() + EVERY_S
        content = {
            "job": self._job,
            "plan": objective.network.spec.plan.model_dump(),
            "heads": self._heads,
            "elapsed_s": budget.elapsed_s,
            "minutes": budget.minutes,
            "weights": objective.network.own_weights(),
            "objective": objective.checkpointed.state_dict(),
            "optimizer": optimizer.state(),
            "rng": rng.bit_generator.state,
            "torch_rng": rng.tensors.get_state(),
            "state": state.model_dump(),
        }
        try:
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            torch.save(content, buffer := io.BytesIO())
            replace_content(buffer.getvalue(), self._path, self._path.with_suffix(PARTIAL))
        except OSError, RuntimeError:
            self._due_s = math.inf
            self._progress.say(f"{self._path.parent} cannot be written to, so an interruption would lose the training.")

    @contextmanager
    def kept_if_interrupted(self) -> Iterator[None]:
        """Delete the file once training has succeeded or failed. Keep it after an interruption or any other error."""
        try:
            yield
        except TrainingError:  # resuming would only repeat the failure
            self._remove()
            raise
        self._remove()

    def _remove(self) -> None:
        for path in (self._path, self._path.with_suffix(PARTIAL)):
            with suppress(OSError):
                path.unlink()
