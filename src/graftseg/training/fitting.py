"""One expert's network, from its first weights to its last, across any interruption."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version

import numpy as np
from torch import Tensor

from graftseg.config.budget import Budget
from graftseg.config.plan import Plan
from graftseg.config.recipe import Recipe
from graftseg.networks import lora
from graftseg.networks.cache import build
from graftseg.networks.seeding import Seeded
from graftseg.networks.segmenter import Design, Segmenter
from graftseg.runtime.devices import Compute
from graftseg.runtime.errors import TrainingError
from graftseg.runtime.progress import Update
from graftseg.store.records import CurvePoint, Expert, Training
from graftseg.training import checkpoint as checkpoints
from graftseg.training.loop import Course, train
from graftseg.training.objectives import Objective
from graftseg.training.optimizers import Optimizer


@dataclass(frozen=True)
class Blueprint:
    """All that decides an expert's training but its data. `names` are its heads'."""

    recipe: Recipe
    plan: Plan
    design: Design
    names: Sequence[str]
    parents: Mapping[str, str]
    seed: int
    compute: Compute

    def trainable(self, start: Expert | None = None, weights: Mapping[str, Tensor] | None = None) -> Segmenter:
        """The network before training: fresh, or with the `weights` that it takes from the expert `start`."""
        with Seeded(self.seed):
            network = build(self.recipe, self.design)
            lora.attach(network, self.recipe.updates.rank)
        if start and weights:
            network.continue_from(weights, [head.name for head in start.heads], self.names)
        network.place(self.compute)
        return network

    def frozen(self, weights: Mapping[str, Tensor]) -> Segmenter:
        with Seeded(0):
            return build(self.recipe, self.design).frozen(weights, self.compute)


@dataclass(frozen=True)
class Fitted:
    blueprint: Blueprint
    budget: Budget
    weights: dict[str, Tensor]
    parameters: int
    curve: tuple[CurvePoint, ...]
    scores: tuple[int, int, dict[str, float]] | None

    def record(self, cases: int, held_out: int = 0) -> Training:
        step, scored, dice = self.scores or (0, 0, {})
        return Training(
            release=version("graftseg"),
            compute=str(self.blueprint.compute),
            seed=self.blueprint.seed,
            steps=self.curve[-1].step,
            seconds=round(self.budget.elapsed_s, 1),
            parameters=self.parameters,
            cases=cases,
            held_out_cases=held_out,
            scored_cases=scored,
            validation_dice=dict(dice),
            curve=self.curve,
            scored_step=step if 0 < step < self.curve[-1].step else None,
        )


def fit(
    blueprint: Blueprint,
    objective: Objective,
    rng: np.random.Generator,
    budget: Budget,
    reserve_s: Callable[[], float],
    checkpoint: checkpoints.Checkpoint,
    update: Update,
    before_step: Callable[[Course], None] = lambda _: None,
) -> Fitted:
    """Train for what is left of the budget, less `reserve_s()`. `rng` is the one that draws the crops."""
    network, course = objective.network, Course()
    optimizer, saved_s = Optimizer(network, blueprint.recipe.schedule), budget.elapsed_s
    if saved := checkpoint.saved:
        network.load(saved["weights"])
        objective.carried.load_state_dict(saved["carried"])
        optimizer.restore(saved["optimizer"])
        rng.bit_generator.state = saved["rng"]
        course = Course(
            saved["step"],
            saved["done"],
            [*map(CurvePoint.model_validate, saved["curve"])],
            saved["losses"],
            saved["scores"],
        )

    team = blueprint.compute.team
    if not team.is_leader:  # each member draws crops of its own
        rng.bit_generator.state = np.random.PCG64([team.rank, int(rng.integers(2**63))]).state

    def after_step() -> None:
        nonlocal saved_s
        update(course.done, str(course))
        if team.is_leader and budget.elapsed_s - saved_s >= checkpoints.EVERY_S:
            saved_s = budget.elapsed_s
            checkpoint.write(
                asdict(course)
                | {
                    "curve": [point.model_dump() for point in course.curve],
                    "plan": blueprint.plan.model_dump(),
                    "heads": list(blueprint.names),
                    "elapsed_s": saved_s,
                    "minutes": budget.minutes,
                    "weights": network.own_weights(),
                    "carried": objective.carried.state_dict(),
                    "optimizer": optimizer.state(),
                    "rng": rng.bit_generator.state,
                }
            )

    train(objective, optimizer, course, budget, reserve_s, lambda: before_step(course), after_step)
    weights = network.own_weights()
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise TrainingError("Training diverged at its last step, and nothing was stored. Lower the recipe's rates.")
    parameters = sum(weight.numel() for weight in network.parameters() if weight.requires_grad)
    return Fitted(blueprint, budget, weights, parameters, tuple(course.curve), course.scores)
