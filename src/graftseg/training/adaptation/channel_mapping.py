"""Without the source, an expert first has to be shown the target in the way that it reads best."""

from collections.abc import Iterator
from statistics import fmean

import torch
from torch import Tensor, nn

from graftseg.networks.segmenter import Segmenter, with_channel_mapping
from graftseg.training.adaptation.quality import QualityEstimator
from graftseg.training.fitting import TrainingConfig
from graftseg.transforms.sampling import Sampler

_TRIAL_SLICES, _LEAST_CASES, _MOST_CASES = 100, 2, 12
_NORM_BATCHES, _NORM_CROPS = 8, 12
_MOST_TRIED_CHANNELS = 4
_BUDGET_SHARE = 0.15


def best_start(
    config: TrainingConfig, prototypes: Tensor | None, target: Sampler, judge: QualityEstimator
) -> Segmenter:
    """Of a few ways to feed it the target's channels, that whose drawings fit its priors and prototypes best.

    Each is tried with batch norms that have the target's statistics, and the first with the source's too.
    """
    assert config.initial
    expert, weights, is_late = config.initial, config.initial_weights, config.budget.deadline(_BUDGET_SHARE)
    crops = [target.batch(_NORM_CROPS).to(config.compute.device) for _ in range(_NORM_BATCHES)]
    entries = judge.entries[: max(_TRIAL_SLICES // judge.entries[0].slicing.count, _LEAST_CASES)][:_MOST_CASES]

    def trials() -> Iterator[Segmenter]:
        for number, mixing in enumerate(
            _mixings(expert.plan.preprocessing.channels, config.spec.plan.preprocessing.channels)
        ):
            if number and is_late():
                return
            if not number:
                yield config.trainable(with_channel_mapping(weights, mixing))
            network = config.trainable(with_channel_mapping(weights, mixing)).train()
            for norm in (module for module in network.modules() if isinstance(module, nn.BatchNorm2d)):
                norm.reset_running_stats()
                norm.momentum = None
            with torch.no_grad(), config.compute.autocast():
                for batch in crops:
                    network(batch.images, batch.coordinates)
            yield network

    def merit(network: Segmenter) -> float:
        judgement = judge.judge(config.frozen(network.own_weights()), iter(entries), prototypes, is_quick=True)
        estimates = judgement.estimates(judge.proposer.heads).values()
        return fmean(
            each.quality * (1 if each.prototype_similarity is None else each.prototype_similarity) for each in estimates
        )

    return max(trials(), key=merit)


def _mixings(known: int, given: int) -> list[Tensor]:
    """Matrices (known, given): the channels as they are or their mean, then each alone. Each is inverted too."""
    plain = torch.eye(known) if known == given else torch.full((known, given), 1 / given)
    alone = [row.expand(known, -1) for row in torch.eye(given)] if 1 < given <= _MOST_TRIED_CHANNELS else []
    return [sign * mixing for mixing in (plain, *alone) for sign in (1, -1)]
