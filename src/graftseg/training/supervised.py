"""Training on labelled cases, which is what `learn` does. Rank 0 checks the labels, and every process trains."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from graftseg.config.plan import Plan
from graftseg.runtime.devices import Compute
from graftseg.runtime.errors import TrainingError
from graftseg.runtime.progress import Update
from graftseg.store.records import Expert
from graftseg.training.averaging import WeightAverage
from graftseg.training.fitting import Fitted, TrainingConfig
from graftseg.training.label_check import LabelCheck
from graftseg.training.loop import fit
from graftseg.training.method import Method, Validated
from graftseg.training.objectives.supervised import SupervisedObjective
from graftseg.training.state import TrainingState
from graftseg.training.validation import Validation
from graftseg.transforms import augmentation
from graftseg.transforms.lesion_synthesis import Lesion
from graftseg.transforms.sampling import Batch, Sampler
from graftseg.transforms.slice_cache import Entry, SliceCache

_COMMIT_S = 2.0  # the time that is kept back for calibrating and storing the expert


class SupervisedLearning(Method):
    def fit(self) -> Fitted:
        job, config, prepared, settings = self.job, self.config, self.data.labelled, self.config.recipe.training
        assert prepared and job.labelled
        self._prepared = prepared
        self._check = LabelCheck.of(prepared.cache, prepared.training + prepared.joining_later, settings.label_check)
        # If the labels fail the check, the held-out score decides, so it must not be taken too soon.
        least_steps = 0 if self._check.has_passed else settings.label_check.least_steps
        entries = prepared.training + prepared.synthetic
        run = SupervisedRun(
            config, entries, prepared.joining_later, least_steps, self.data.lesions, job.request.objective
        )
        validation = Validation(job.labelled.dataset, prepared.held_out, config) if prepared.held_out else None
        with job.progress.task(f"Learning {job.name}") as update:
            return config.compute.processes.broadcast(run).train(prepared.cache, validation, update)

    def validate(self, fitted: Fitted) -> Validated:
        prepared = self._prepared
        training = fitted.record(len(prepared.training), len(prepared.held_out))
        if training.scored_step:
            training = training.replace(cases=training.cases + len(prepared.joining_later))
        doubtful = self._check.doubtful(self.hierarchy.placement.names, training, self.job.request.force)
        return Validated(training, fitted.prototypes, self.data.parents, doubtful)


@dataclass(frozen=True)
class SupervisedRun:
    """Everything that a process needs besides the slice cache, so that only rank 0 reads the data and the model.

    The `joining_later` cases are held out for at least `least_steps`. They are then scored, and trained on from there.
    """

    config: TrainingConfig
    entries: list[Entry]
    joining_later: list[Entry]
    least_steps: int
    lesions: Sequence[Lesion]
    objective: Callable[..., SupervisedObjective]

    def train(self, cache: SliceCache, validation: Validation | None, update: Update) -> Fitted:
        """Train on this process's share of each batch. Only rank 0 has a `validation`, if any cases are held out."""
        config, plan, compute = self.config, self.config.plan, self.config.compute
        settings, rng = config.recipe.training, config.rng
        batch_size = math.ceil(plan.batch / compute.processes.size)
        cache.share(compute.processes)

        def batches(entries: list[Entry], plan: Plan) -> Callable[[], Batch]:
            sampler = Sampler(cache, entries, config.covers, plan, rng, self.lesions, compute.device)
            return partial(sampler.batch, batch_size)

        crops = []
        if validation:
            next_batch = batches([*validation.held_out.values()], plan.replace(augmentation=augmentation.NONE))
            count = settings.validation_slabs if plan.preprocessing.slab else settings.validation_crops
            crops = [next_batch() for _ in range(0, count, batch_size)]
        network, average = config.trainable(), WeightAverage(settings.averaging_rate)
        objective = self.objective(network, config.recipe.objective, compute, batches(self.entries, plan), crops)

        # Cases that join are sampled twice as often. They join earlier if they are a larger share of the data.
        after_joining = batches(self.entries + 2 * self.joining_later, plan)
        cases = sum(not entry.is_synthetic for entry in self.entries + self.joining_later)
        join_at = np.clip(1 - 4 * len(self.joining_later) / cases, *settings.join_between)

        def before_step(state: TrainingState) -> None:
            if not self.joining_later or state.done < join_at - settings.averaging_share:
                return
            is_due = state.done >= join_at and state.step >= self.least_steps
            if validation and not state.scores:
                # The learning rate is still high, so an average of the latest weights is nearer to the final ones.
                average.update(network.own_weights())
                state.scores = validation.score(average.weights, state.step, objective) if is_due else None
            if is_due:
                objective.next_batch, objective.held_out = after_joining, ()

        def reserve_s() -> float:
            return _COMMIT_S + (validation.reserve_s(objective) if validation and not self.joining_later else 0)

        fitted = fit(config, objective, reserve_s, update, before_step)
        if validation and not fitted.state.scores:
            fitted.state.scores = validation.score(fitted.weights, fitted.state.step, objective)
        return fitted


def train_as_worker(compute: Compute) -> Expert:
    """Take part in `learn` as a process other than rank 0: receive the run, train, and receive the stored expert."""
    run: SupervisedRun = compute.processes.receive()
    run = replace(run, config=replace(run.config, compute=compute))
    # Training diverges in all processes at once. Rank 0 then sends its error in place of the expert.
    with SliceCache(run.config.plan.preprocessing, np.random.default_rng(0)) as cache, suppress(TrainingError):
        run.train(cache, None, lambda *_: None)
    expert: Expert = compute.processes.receive()
    return expert
