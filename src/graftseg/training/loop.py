"""The one training loop."""

import math
from collections.abc import Callable
from statistics import fmean

import numpy as np

from graftseg.config.training import TrainingSettings
from graftseg.runtime.errors import TrainingError
from graftseg.runtime.progress import Update
from graftseg.store.records import CurvePoint
from graftseg.training.fitting import Fitted, TrainingConfig
from graftseg.training.objective import Objective
from graftseg.training.optimizers import Optimizer
from graftseg.training.parallel import BatchNorm, distributed_loss
from graftseg.training.state import TrainingState


def fit(
    config: TrainingConfig,
    objective: Objective,
    reserve_s: Callable[[], float],
    update: Update,
    before_step: Callable[[TrainingState], None] = lambda _: None,
) -> Fitted:
    """Train the objective's network until the budget's steps are done, or only `reserve_s()` of its time is left.

    The schedule follows the share of training that is done, so it fits the time on any machine. The last weights are
    the result: the learning rate ends at zero, and a few held-out cases could not pick better ones.
    """
    network, processes, recipe = objective.network, config.compute.processes, config.recipe
    rng, budget, checkpoint = config.rng, config.budget, config.checkpoint
    norms = [module for module in network.modules() if isinstance(module, BatchNorm)]
    optimizer = Optimizer(network, recipe.schedule)
    state = checkpoint.restore(objective, optimizer, rng)
    if not processes.is_main:  # each process samples different crops
        rng.bit_generator.state = np.random.PCG64([processes.rank, int(rng.integers(2**63))]).state
    began_s, began_at = budget.elapsed_s, state.done

    with distributed_loss(objective) as loss_at:
        while state.done < 1:
            before_step(state)
            network.train()
            for norm in norms:  # the statistics follow quickly at first, and are a long average later
                norm.momentum = max(4 / (state.step + 4), 0.02)
            loss = loss_at(state.done)  # samples a batch, and runs the network on it
            loss.backward()
            optimizer.step(state.done)

            state.step += 1
            spent_s, left_s = budget.elapsed_s - began_s, max(budget.left_s - reserve_s(), 0)
            done = state.step / budget.steps if budget.steps else 1 - (1 - began_at) * left_s / (spent_s + left_s)
            shares, losses = zip(*processes.all_gather((done, loss.item())), strict=True)
            state.done = shares[0]  # all processes follow rank 0's clock
            state.losses.append(fmean(losses))
            if _has_diverged(objective, state):
                raise TrainingError(
                    f"Training diverged at step {state.step}, and nothing was stored. "
                    "Lower the recipe's learning_rate and update_rate."
                )

            if _is_validation_due(state, recipe.training):
                dice, mean = objective.validate(), fmean(state.losses)
                state.curve.append(CurvePoint(step=state.step, seconds=budget.elapsed_s, loss=mean, crop_dice=dice))
                state.losses.clear()
            update(state.done, str(state))
            if processes.is_main:
                checkpoint.save_if_due(objective, optimizer, rng, state, budget)
    parameters = sum(weight.numel() for weight in network.parameters() if weight.requires_grad)
    return Fitted(config, network.own_weights(), objective.prototype_bank.entries, parameters, state)


def _has_diverged(objective: Objective, state: TrainingState) -> bool:
    """Check the latest loss. After the last step, which no loss follows, check the weights too."""
    weights = objective.network.own_weights().values() if state.done >= 1 else ()
    return not (math.isfinite(state.losses[-1]) and all(weight.isfinite().all() for weight in weights))


def _is_validation_due(state: TrainingState, settings: TrainingSettings) -> bool:
    is_spaced = not state.curve or len(state.losses) >= settings.steps_between_points
    return state.done >= 1 or (is_spaced and state.done >= (len(state.curve) + 1) / settings.curve_points)
