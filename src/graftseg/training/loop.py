"""The one training loop."""

import math
from collections.abc import Callable
from statistics import fmean

from torch import nn

from graftseg.errors import GraftsegError
from graftseg.progress import Update
from graftseg.recipes import Schedule
from graftseg.store.records import CurvePoint
from graftseg.training.budget import Budget
from graftseg.training.objectives import Objective
from graftseg.training.optimizers import Optimizer

_VALIDATIONS = 10
_STEPS_BETWEEN = 40  # so that validation stays a small part of a short run


def train(
    network: nn.Module,
    objective: Objective,
    schedule: Schedule,
    budget: Budget,
    reserve_s: Callable[[], float],
    update: Update,
) -> list[CurvePoint]:
    """Train until the steps are done, or until only `reserve_s()` of the budget is left.

    The schedule follows the share of the work that is done, so it fits the time on any machine. The last
    weights are the result: the rate ends at zero, and a few held-out cases could not pick better ones.
    """
    optimizer = Optimizer(network, schedule)
    norms = [module for module in network.modules() if isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d)]
    began_s = budget.elapsed_s
    curve: list[CurvePoint] = []
    losses: list[float] = []
    step, done, status = 0, 0.0, ""
    while done < 1:
        network.train()
        for norm in norms:  # quick to follow at first, and a long average once the weights settle
            norm.momentum = max(4 / (step + 4), 0.02)
        loss = objective.loss()
        loss.backward()
        losses.append(loss.item())
        if not math.isfinite(losses[-1]):
            raise GraftsegError(
                f"Training diverged at step {step + 1}, and nothing was stored. Lower the recipe's rates."
            )
        optimizer.step(done)
        step += 1
        spent_s = budget.elapsed_s - began_s
        done = step / budget.steps if budget.steps else spent_s / (spent_s + max(budget.left_s - reserve_s(), 0))
        if done >= 1 or (done >= (len(curve) + 1) / _VALIDATIONS and len(losses) >= _STEPS_BETWEEN * bool(curve)):
            network.eval()
            dice = objective.validate()
            curve.append(CurvePoint(step=step, seconds=budget.elapsed_s, loss=fmean(losses), crop_dice=dice))
            status = f"loss {fmean(losses):.3f}" + ("" if dice is None else f"  validation Dice {dice:.1f}")
            losses.clear()
        update(done, f"step {step}  {status}")
    return curve
