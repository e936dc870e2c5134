"""Without the source, an expert first has to be shown the target in the way that it reads best."""

from collections.abc import Iterator, Mapping
from statistics import fmean

import torch
from torch import Tensor, nn

from graftseg.config.budget import Budget
from graftseg.networks.segmenter import Segmenter, rewired
from graftseg.store.records import Expert
from graftseg.training.adaptation.quality import Judge
from graftseg.training.fitting import Blueprint
from graftseg.transforms.sampling import Sampler

_TRIAL_SLICES, _LEAST_CASES, _MOST_CASES = 100, 2, 12
_NORM_BATCHES, _NORM_CROPS = 8, 12
_MOST_TRIED_CHANNELS = 4
_BUDGET_SHARE = 0.15


def best_start(
    expert: Expert,
    weights: Mapping[str, Tensor],
    prototypes: Tensor | None,
    blueprint: Blueprint,
    target: Sampler,
    judge: Judge,
    budget: Budget,
) -> Segmenter:
    """Of a few ways to feed it the target's channels, that whose drawings fit its priors and prototypes best.

    Each is tried with batch norms that have the target's statistics, and the first with the source's too.
    """
    until_s = budget.elapsed_s + budget.share_s(_BUDGET_SHARE)
    crops = [target.batch(_NORM_CROPS).to(blueprint.compute.device) for _ in range(_NORM_BATCHES)]
    entries = judge.entries[: max(_TRIAL_SLICES // judge.entries[0].slicing.count, _LEAST_CASES)][:_MOST_CASES]

    def trials() -> Iterator[Segmenter]:
        for number, mixing in enumerate(_mixings(expert.plan.view.channels, blueprint.design.channels)):
            if number and budget.elapsed_s > until_s:
                return
            if not number:
                yield blueprint.trainable(expert, rewired(weights, mixing))
            network = blueprint.trainable(expert, rewired(weights, mixing)).train()
            for norm in (module for module in network.modules() if isinstance(module, nn.BatchNorm2d)):
                norm.reset_running_stats()
                norm.momentum = None
            with torch.no_grad(), blueprint.compute.autocast():
                for batch in crops:
                    network(batch.images, batch.places)
            yield network

    def merit(network: Segmenter) -> float:
        judgement = judge.judge(blueprint.frozen(network.own_weights()), iter(entries), prototypes, is_quick=True)
        signs = judgement.signs(judge.proposer.heads).values()
        return fmean(each.quality * (1 if each.likeness is None else each.likeness) for each in signs)

    return max(trials(), key=merit)


def _mixings(known: int, given: int) -> list[Tensor]:
    """Matrices (known, given): the channels as they are or their mean, then each alone. Each is inverted too."""
    plain = torch.eye(known) if known == given else torch.full((known, given), 1 / given)
    alone = [row.expand(known, -1) for row in torch.eye(given)] if 1 < given <= _MOST_TRIED_CHANNELS else []
    return [sign * mixing for mixing in (plain, *alone) for sign in (1, -1)]
