"""Training one expert's network on cached cases."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from graftseg.errors import GraftsegError
from graftseg.inference.library import Library
from graftseg.inference.nesting import within
from graftseg.networks import lowrank
from graftseg.networks.segmenter import Segmenter
from graftseg.networks.vit import Pretrained
from graftseg.progress import Update
from graftseg.recipes import Recipe
from graftseg.store.plan import Plan
from graftseg.store.records import CurvePoint, Expert
from graftseg.training import augmentation
from graftseg.training.loop import train
from graftseg.training.objectives.supervised import Supervised
from graftseg.training.preparation import Prepared
from graftseg.training.sampling import Sampler
from graftseg.training.validation import Validation

_VALIDATION_CROPS = 24


@dataclass(frozen=True)
class Blueprint:
    """All that decides an expert's network, and the expert whose weights it starts from, if any."""

    recipe: Recipe
    plan: Plan
    pretrained: Pretrained
    stacks_on: tuple[str, ...]
    names: Sequence[str]
    parents: Mapping[str, str]
    start: Expert | None

    def build(self, library: Library) -> Segmenter:
        stack = library.stack(self.stacks_on)
        return Segmenter(self.pretrained, stack, self.recipe.decoder, self.plan.view.planes, len(self.names))


@dataclass(frozen=True)
class Fitted:
    weights: dict[str, Tensor]
    parameters: int
    curve: tuple[CurvePoint, ...]
    seconds_per_px: float


def fit(
    blueprint: Blueprint, prepared: Prepared, validation: Validation, library: Library, seed: int, update: Update
) -> Fitted:
    """Train for what is left of the budget, less the time that `validation` will need."""
    plan, recipe, names, compute = blueprint.plan, blueprint.recipe, blueprint.names, library.compute
    rng = np.random.default_rng([seed, 1])
    covers = np.array([within(name, names, blueprint.parents) for name in names]).T
    sampler = Sampler(prepared.cache, prepared.training, covers, plan, rng)
    plain = plan.model_copy(update={"augmentation": augmentation.NONE})
    held_out = Sampler(prepared.cache, list(prepared.held_out.values()), covers, plain, rng)
    crops = [held_out.batch() for _ in range(math.ceil(_VALIDATION_CROPS / plan.batch)) if prepared.held_out]

    torch.default_generator.manual_seed(seed)
    network = blueprint.build(library)
    lowrank.attach(network, recipe.updates.rank)
    if start := blueprint.start:
        network.continue_from(library.tensors(start.weights), [s.name for s in start.structures], names)
    network.place(compute.device, compute.dtype)
    objective = Supervised(network, sampler.batch, crops, recipe.objective, compute)
    curve = train(
        network,
        objective,
        recipe.schedule,
        validation.budget,
        lambda: validation.reserve_s(objective.seconds_per_px),
        update,
    )
    weights = network.own_weights()
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise GraftsegError("Training diverged at its last step, and nothing was stored. Lower the recipe's rates.")
    parameters = sum(weight.numel() for weight in network.parameters() if weight.requires_grad)
    return Fitted(weights, parameters, tuple(curve), objective.seconds_per_px)
