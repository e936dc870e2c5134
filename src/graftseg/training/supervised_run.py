"""Training on prepared cases, which is the part of `learn` that a whole team takes part in."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from graftseg.runtime.devices import Compute
from graftseg.runtime.errors import TrainingError
from graftseg.runtime.progress import Update
from graftseg.store.records import Expert
from graftseg.training.averaging import WeightAverage
from graftseg.training.fitting import Fitted, TrainingConfig, fit
from graftseg.training.loop import TrainingState
from graftseg.training.objectives.supervised import Supervised
from graftseg.training.validation import Validation
from graftseg.transforms import augmentation
from graftseg.transforms.lesion_synthesis import Lesion
from graftseg.transforms.sampling import Sampler
from graftseg.transforms.slice_cache import Entry, SliceCache

_VALIDATION_CROPS = 24
_VALIDATION_SLABS = 6
_JOINING = 0.3, 0.75
_AVERAGED, _FOLLOWING = 0.05, 0.1
_STORING_S = 2.0


@dataclass(frozen=True)
class SupervisedRun:
    """All that a member needs besides the cache, so that only the leader reads the data and the model.

    The `spare` cases are held out at
    first, for at least `least_steps`. They are then scored, and teach for the rest of the time.
    """

    config: TrainingConfig
    entries: Sequence[Entry]
    spare: Sequence[Entry]
    least_steps: int
    lesions: Sequence[Lesion]
    objective: Callable[..., Supervised]

    def train(self, cache: SliceCache, validation: Validation | None, update: Update) -> Fitted:
        """Only the leader has a `validation`. The plan's batch is split among the members."""
        config, plan, compute = self.config, self.config.plan, self.config.compute
        cache.share(compute.processes)
        rng, covers = config.sampling_rng(), config.covers
        own, held_out = math.ceil(plan.batch / compute.processes.size), validation.held_out if validation else []
        plain = plan.replace(augmentation=augmentation.NONE)
        checker = Sampler(cache, held_out, covers, plain, rng, self.lesions, compute.device)
        count = math.ceil((_VALIDATION_SLABS if plan.preprocessing.slab else _VALIDATION_CROPS) / own)
        crops = [checker.batch(own) for _ in range(count) if held_out]
        # The spare cases come late, so they are sampled twice as often.
        first, later = (
            Sampler(cache, [*self.entries, *spare], covers, plan, rng, self.lesions, compute.device)
            for spare in ((), 2 * [*self.spare])
        )
        network = config.trainable()
        objective = self.objective(network, config.recipe.objective, compute, lambda: first.batch(own), crops)

        average, joining = WeightAverage(_FOLLOWING), self._joining

        def score(step: int, weights: Mapping[str, Tensor]) -> tuple[int, int, dict[str, float]]:
            if not (validation and held_out):
                return step, 0, {}
            if not objective.seconds_per_px:
                network.eval()
                objective.validate()
            return step, *validation.run(weights, objective.seconds_per_px)

        def before_step(state: TrainingState) -> None:
            # The rate is still high, so an average of the latest weights comes nearer to the final ones.
            if self.spare and validation and not state.scores and state.done >= joining - _AVERAGED:
                average.update(network.own_weights())
            if self.spare and state.done >= joining and state.step >= self.least_steps:
                state.scores = state.scores or score(state.step, average.weights)
                objective.draw, objective.held_out = lambda: later.batch(own), ()

        def reserve_s() -> float:
            is_due = validation and objective.held_out and not self.spare
            return _STORING_S + (validation.reserve_s(objective.seconds_per_px) if validation and is_due else 0)

        fitted = fit(config, objective, rng, reserve_s, update, before_step)
        return replace(fitted, scores=fitted.scores or score(fitted.curve[-1].step, fitted.weights))

    @property
    def _joining(self) -> float:
        """The share of training after which the spare cases join: the sooner, the larger their part of the data."""
        cases = sum(not entry.is_synthetic for entry in self.entries) + len(self.spare)
        return float(np.clip(1 - 4 * len(self.spare) / cases, *_JOINING))


def follow(compute: Compute) -> Expert:
    """`learn`, for every member but the leader: help to train, and hear what became of it."""
    given: SupervisedRun = compute.processes.receive()
    assignment = replace(given, config=replace(given.config, compute=compute))
    # Training diverges for all members at once, and the leader then says so.
    with SliceCache(given.config.plan.preprocessing, np.random.default_rng(0)) as cache, suppress(TrainingError):
        assignment.train(cache, None, lambda *_: None)
    learned: Expert = compute.processes.receive()
    return learned
