"""The one training loop."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean

from graftseg.config.budget import Budget
from graftseg.runtime.errors import TrainingError
from graftseg.store.records import CurvePoint
from graftseg.training.objective import Objective
from graftseg.training.optimizers import Optimizer
from graftseg.training.parallel import Norm, shared_loss

_VALIDATIONS = 10
_STEPS_BETWEEN = 40  # so that validation stays a small part of a short run


@dataclass
class TrainingState:
    """How far training has come. `done` is the share of the work, and `losses` are those since the curve's end.

    `scores` are the step at which held-out cases were scored, their number, and each structure's Dice.
    """

    step: int = 0
    done: float = 0.0
    curve: list[CurvePoint] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    scores: tuple[int, int, dict[str, float]] | None = None

    def __str__(self) -> str:
        loss = f"  loss {self.curve[-1].loss:.3f}" if self.curve else ""
        dice = self.curve[-1].crop_dice if self.curve else None
        return f"step {self.step}{loss}" + ("" if dice is None else f"  validation Dice {dice:.1f}")


def train(
    objective: Objective,
    optimizer: Optimizer,
    state: TrainingState,
    budget: Budget,
    reserve_s: Callable[[], float],
    before_step: Callable[[], None],
    after_step: Callable[[], None],
) -> None:
    """Go on with the `state` until the steps are done, or until only `reserve_s()` of the budget is left.

    The schedule follows the share of the work that is done, so it fits the time on any machine. The last
    weights are the result: the rate ends at zero, and a few held-out cases could not pick better ones.
    """
    network, curve, losses = objective.network, state.curve, state.losses
    norms = [module for module in network.modules() if isinstance(module, Norm)]
    began_s, before, processes = budget.elapsed_s, state.done, objective.compute.processes
    loss_at = shared_loss(objective) if processes.size > 1 else objective.loss
    while state.done < 1:
        before_step()
        network.train()
        for norm in norms:  # quick to follow at first, and a long average once the weights settle
            norm.momentum = max(4 / (state.step + 4), 0.02)
        loss = loss_at(state.done)
        loss.backward()
        optimizer.step(state.done)
        state.step += 1
        spent_s, left_s = budget.elapsed_s - began_s, max(budget.left_s - reserve_s(), 0)
        done = state.step / budget.steps if budget.steps else 1 - (1 - before) * left_s / (spent_s + left_s)
        reports = processes.all_gather((done, loss.item()))
        state.done = reports[0][0]  # the leader's clock is everyone's
        losses.append(fmean(own for _, own in reports))
        if not math.isfinite(losses[-1]):
            raise TrainingError(
                f"Training diverged at step {state.step}, and nothing was stored. Lower the recipe's rates."
            )
        is_due = state.done >= (len(curve) + 1) / _VALIDATIONS and len(losses) >= _STEPS_BETWEEN * bool(curve)
        if state.done >= 1 or is_due:
            network.eval()
            dice = objective.validate()
            curve.append(CurvePoint(step=state.step, seconds=budget.elapsed_s, loss=fmean(losses), crop_dice=dice))
            losses.clear()
        after_step()
