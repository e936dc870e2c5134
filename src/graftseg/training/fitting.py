"""What the training loop starts from, and what it returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from graftseg.config.budget import Budget
from graftseg.config.plan import Plan
from graftseg.config.recipe import Recipe
from graftseg.inference.segmenting import LoadedExpert
from graftseg.labels.hierarchy import within
from graftseg.networks.building import build_network
from graftseg.networks.contract import NetworkSpec
from graftseg.networks.segmenter import Segmenter
from graftseg.runtime.devices import Compute
from graftseg.store.records import Expert, Structure, Training
from graftseg.training.checkpoint import Checkpoint
from graftseg.training.state import Scores, TrainingState
from graftseg.transforms.randomness import RunGenerator


@dataclass(frozen=True)
class TrainingConfig:
    """Everything that determines an expert's training, except its data. `initial` is the expert that it starts from."""

    spec: NetworkSpec
    heads: Sequence[Structure]
    parents: Mapping[str, str]
    initial: Expert | None
    initial_weights: Mapping[str, Tensor]
    seed: int
    budget: Budget
    checkpoint: Checkpoint
    compute: Compute

    @property
    def recipe(self) -> Recipe:
        return self.spec.recipe

    @property
    def plan(self) -> Plan:
        return self.spec.plan

    @property
    def names(self) -> list[str]:
        return [head.name for head in self.heads]

    @property
    def covers(self) -> NDArray[np.bool_]:
        """A matrix whose entry (a, b) is true if head a is head b, or lies inside it."""
        return np.array([within(name, self.names, self.parents) for name in self.names]).T

    @cached_property
    def rng(self) -> RunGenerator:
        return RunGenerator(self.seed)

    def trainable(self, weights: Mapping[str, Tensor] | None = None) -> Segmenter:
        """Build the network to train. It starts from the initial expert's weights, or from these in their place."""
        network = build_network(self.spec, self.rng.tensors.manual_seed(self.seed))
        if self.initial and not self.checkpoint.saved:
            earlier = [head.name for head in self.initial.heads]
            network.continue_from(weights or self.initial_weights, earlier, self.names)
        network.place(self.compute)
        return network

    def frozen(self, weights: Mapping[str, Tensor]) -> Segmenter:
        """Build the network for prediction, with these weights."""
        return build_network(self.spec).frozen(weights, self.compute)

    def loaded(self, weights: Mapping[str, Tensor]) -> LoadedExpert:
        """Return the expert as `predict` would run it with these weights."""
        return LoadedExpert(self.frozen(weights), self.plan, self.heads, self.parents, self.compute)


@dataclass(frozen=True)
class Fitted:
    """A trained network's own `weights`. `prototypes` are those of the latest labelled crops."""

    config: TrainingConfig
    weights: dict[str, Tensor]
    prototypes: Tensor
    parameters: int
    state: TrainingState

    def record(self, cases: int, held_out: int = 0) -> Training:
        """Describe the run for the expert's record, given how many cases were trained on and held out."""
        config, state, scores = self.config, self.state, self.state.scores or Scores()
        return Training(
            release=version("graftseg"),
            compute=str(config.compute),
            seed=config.seed,
            steps=state.step,
            seconds=round(config.budget.elapsed_s, 1),
            parameters=self.parameters,
            cases=cases,
            held_out_cases=held_out,
            scored_cases=scores.cases,
            validation_dice=scores.dice,
            curve=tuple(state.curve),
            scored_step=scores.step if 0 < scores.step < state.step else None,
        )
