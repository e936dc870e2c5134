"""The objective that a recipe adapts with."""

from functools import partial

import numpy as np
from torch import Tensor

from graftseg.config.budget import Budget
from graftseg.config.recipe import Adapting
from graftseg.networks.cycle import Cycle
from graftseg.networks.segmenter import Segmenter
from graftseg.training.fitting import Blueprint
from graftseg.training.objectives import Objective
from graftseg.training.objectives.cycle import CyclePrototypes
from graftseg.training.objectives.self_training import SelfTraining
from graftseg.training.pseudo_labels.predictions import Proposer
from graftseg.training.pseudo_labels.teacher import Teacher
from graftseg.transforms.domain_sampling import Domain, StyledSampler


def objective_for(
    network: Segmenter,
    settings: Adapting,
    source: Domain | None,
    target: Domain,
    prototypes: Tensor | None,
    proposer: Proposer,
    blueprint: Blueprint,
    budget: Budget,
    rng: np.random.Generator,
) -> Objective:
    recipe, compute = blueprint.recipe, blueprint.compute
    sampler_of = partial(StyledSampler, blueprint=blueprint, rng=rng)
    if isinstance(network, Cycle):
        assert settings.cycle and source
        network.pair_up()
        draws = sampler_of(source).batch, sampler_of(target).batch
        return CyclePrototypes(
            network, recipe.objective, compute, settings.cycle, settings.prototypes, recipe.schedule, *draws
        )
    priors = [head.prior if settings.anatomy else None for head in proposer.heads]
    teacher = Teacher(target, proposer, priors, blueprint, budget)
    labelled = sampler_of(source) if source else None
    return SelfTraining(network, recipe.objective, compute, settings, labelled, teacher, sampler_of, prototypes)
