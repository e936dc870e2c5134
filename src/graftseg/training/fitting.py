"""One expert's network, from its first weights to its last, across any interruption."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from graftseg.config.budget import Budget
from graftseg.config.plan import Plan
from graftseg.config.recipe import Recipe
from graftseg.inference.segmenting import LoadedExpert
from graftseg.networks.building import build_network
from graftseg.networks.contract import NetworkSpec
from graftseg.networks.segmenter import Segmenter
from graftseg.runtime.devices import Compute
from graftseg.runtime.errors import TrainingError
from graftseg.runtime.progress import Update
from graftseg.store.records import CurvePoint, Expert, Structure, Training
from graftseg.training import checkpoint as checkpoints
from graftseg.training.loop import TrainingState, train
from graftseg.training.objective import Objective
from graftseg.training.optimizers import Optimizer
from graftseg.transforms.sampling import covering


@dataclass(frozen=True)
class TrainingConfig:
    """All that decides an expert's training but its data. `initial` is the expert that it starts from."""

    spec: NetworkSpec
    heads: Sequence[Structure]
    parents: Mapping[str, str]
    initial: Expert | None
    initial_weights: Mapping[str, Tensor]
    seed: int
    budget: Budget
    checkpoint: checkpoints.Checkpoint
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
        return covering(self.names, self.parents)

    def sampling_rng(self) -> np.random.Generator:
        """Return a new generator for this run's crops and their augmentation."""
        return np.random.default_rng([self.seed, 1])

    def trainable(self, weights: Mapping[str, Tensor] | None = None) -> Segmenter:
        """Build the network to train. It starts from the initial expert's weights, or from these in their place."""
        network = build_network(self.spec, self.seed)
        if self.initial and not self.checkpoint.saved:
            earlier = [head.name for head in self.initial.heads]
            network.continue_from(weights or self.initial_weights, earlier, self.names)
        network.place(self.compute)
        return network

    def frozen(self, weights: Mapping[str, Tensor]) -> Segmenter:
        return build_network(self.spec).frozen(weights, self.compute)

    def loaded(self, weights: Mapping[str, Tensor]) -> LoadedExpert:
        """Return the expert as `predict` would run it with these weights."""
        return LoadedExpert(self.frozen(weights), self.plan, self.heads, self.parents, self.compute)


@dataclass(frozen=True)
class Fitted:
    """`prototypes` are those of the latest labelled crops."""

    config: TrainingConfig
    weights: dict[str, Tensor]
    prototypes: Tensor
    parameters: int
    curve: tuple[CurvePoint, ...]
    scores: tuple[int, int, dict[str, float]] | None

    def record(self, cases: int, held_out: int = 0) -> Training:
        step, scored, dice = self.scores or (0, 0, {})
        return Training(
            release=version("graftseg"),
            compute=str(self.config.compute),
            seed=self.config.seed,
            steps=self.curve[-1].step,
            seconds=round(self.config.budget.elapsed_s, 1),
            parameters=self.parameters,
            cases=cases,
            held_out_cases=held_out,
            scored_cases=scored,
            validation_dice=dict(dice),
            curve=self.curve,
            scored_step=step if 0 < step < self.curve[-1].step else None,
        )


def fit(
    config: TrainingConfig,
    objective: Objective,
    rng: np.random.Generator,
    reserve_s: Callable[[], float],
    update: Update,
    before_step: Callable[[TrainingState], None] = lambda _: None,
) -> Fitted:
    """Train for what is left of the budget, less `reserve_s()`. `rng` is the one that draws the crops."""
    network, state, budget, checkpoint = objective.network, TrainingState(), config.budget, config.checkpoint
    optimizer, saved_s = Optimizer(network, config.recipe.schedule), budget.elapsed_s
    if saved := checkpoint.saved:
        network.load(saved["weights"])
        objective.carried.load_state_dict(saved["carried"])
        optimizer.restore(saved["optimizer"])
        rng.bit_generator.state = saved["rng"]
        state = TrainingState(
            saved["step"],
            saved["done"],
            [*map(CurvePoint.model_validate, saved["curve"])],
            saved["losses"],
            saved["scores"],
        )

    processes = config.compute.processes
    if not processes.is_leader:  # each member draws crops of its own
        rng.bit_generator.state = np.random.PCG64([processes.rank, int(rng.integers(2**63))]).state

    def after_step() -> None:
        nonlocal saved_s
        update(state.done, str(state))
        if processes.is_leader and budget.elapsed_s - saved_s >= checkpoints.EVERY_S:
            saved_s = budget.elapsed_s
            checkpoint.write(
                asdict(state)
                | {
                    "curve": [point.model_dump() for point in state.curve],
                    "plan": config.plan.model_dump(),
                    "heads": list(config.names),
                    "elapsed_s": saved_s,
                    "minutes": budget.minutes,
                    "weights": network.own_weights(),
                    "carried": objective.carried.state_dict(),
                    "optimizer": optimizer.state(),
                    "rng": rng.bit_generator.state,
                }
            )

    train(objective, optimizer, state, budget, reserve_s, lambda: before_step(state), after_step)
    weights = network.own_weights()
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise TrainingError("Training diverged at its last step, and nothing was stored. Lower the recipe's rates.")
    parameters = sum(weight.numel() for weight in network.parameters() if weight.requires_grad)
    return Fitted(config, weights, objective.memory.entries, parameters, tuple(state.curve), state.scores)
