"""Training one expert's network on cached cases."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from graftseg.errors import GraftsegError
from graftseg.inference.library import Library
from graftseg.inference.nesting import within
from graftseg.networks import lowrank
from graftseg.networks.segmenter import Design, Segmenter
from graftseg.progress import Update
from graftseg.recipes import Recipe
from graftseg.store.plan import Plan
from graftseg.store.records import CurvePoint, Expert
from graftseg.training import augmentation
from graftseg.training.loop import train
from graftseg.training.objectives.supervised import Supervised
from graftseg.training.planting import Lesion
from graftseg.training.preparation import Prepared
from graftseg.training.sampling import Sampler
from graftseg.training.validation import Validation

MakeObjective = Callable[..., Supervised]
"""Takes `Supervised`'s arguments."""

_VALIDATION_CROPS = 24
_VALIDATION_SLABS = 6


@dataclass(frozen=True)
class Blueprint:
    """All that decides an expert's training. `names` are its heads', and `start` has its first weights, if any."""

    recipe: Recipe
    plan: Plan
    design: Design
    names: Sequence[str]
    parents: Mapping[str, str]
    lesions: Sequence[Lesion]
    start: Expert | None
    objective: MakeObjective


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
    # A flat crop is resampled in less time than a GPU takes to be told how. A slab is not.
    device = compute.device if plan.view.slab else torch.device("cpu")
    sampler = Sampler(prepared.cache, prepared.training, covers, plan, rng, blueprint.lesions, device)
    plain = plan.model_copy(update={"augmentation": augmentation.NONE})
    held_out = Sampler(prepared.cache, list(prepared.held_out.values()), covers, plain, rng, blueprint.lesions, device)
    count = math.ceil((_VALIDATION_SLABS if plan.view.slab else _VALIDATION_CROPS) / plan.batch)
    crops = [held_out.batch() for _ in range(count) if prepared.held_out]

    torch.default_generator.manual_seed(seed)
    network = Segmenter(blueprint.design)
    lowrank.attach(network, recipe.updates.rank)
    if start := blueprint.start:
        network.continue_from(library.tensors(start.weights), [head.name for head in start.heads], names)
    network.place(compute)
    objective = blueprint.objective(network, sampler.batch, crops, recipe.objective, compute)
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
