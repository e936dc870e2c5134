"""For source-free adaptation, find the mapping of the target's channels on which the expert does best."""

from collections.abc import Iterator
from statistics import fmean

import torch
from torch import Tensor, nn

from graftseg.config.adaptation import ChannelMappingSettings
from graftseg.networks.segmenter import Segmenter, with_channel_mapping
from graftseg.training.adaptation.quality import QualityEstimator
from graftseg.training.fitting import TrainingConfig
from graftseg.transforms.sampling import Sampler


def best_mapped_network(
    config: TrainingConfig, prototypes: Tensor | None, target: Sampler, estimator: QualityEstimator
) -> Segmenter:
    """Return the initial expert's network with the channel mapping whose masks best fit its priors and `prototypes`.

    Each mapping is tried with the target's batch-norm statistics, and the first one with the source's too.
    """
    assert config.initial and config.recipe.adaptation
    settings = config.recipe.adaptation.channel_mapping
    is_late = config.budget.deadline(settings.time_share)
    batches = [target.batch(settings.norm_crops).to(config.compute.device) for _ in range(settings.norm_batches)]
    count = max(settings.most_slices // estimator.entries[0].slicing.count, settings.least_cases)
    entries = estimator.entries[: min(count, settings.most_cases)]
    mappings = _mappings(config.initial.plan.preprocessing.channels, config.plan.preprocessing.channels, settings)

    def trials() -> Iterator[Segmenter]:
        yield config.trainable(with_channel_mapping(config.initial_weights, mappings[0]))
        for mapping in mappings:
            network = config.trainable(with_channel_mapping(config.initial_weights, mapping)).train()
            for norm in (module for module in network.modules() if isinstance(module, nn.BatchNorm2d)):
                norm.reset_running_stats()
                norm.momentum = None
            with torch.no_grad(), config.compute.autocast():
                for batch in batches:
                    network(batch.images, batch.coordinates)
            yield network
            if is_late():
                return

    def score(network: Segmenter) -> float:
        report = estimator.estimate(config.frozen(network.own_weights()), entries, prototypes, is_quick=True)
        return fmean(
            each.quality * (1 if each.prototype_similarity is None else each.prototype_similarity)
            for each in report.estimates(config.heads).values()
        )

    return max(trials(), key=score)


def _mappings(trained: int, given: int, settings: ChannelMappingSettings) -> list[Tensor]:
    """Return matrices (trained, given): the identity or the mean, then each channel alone, and each one's negative."""
    whole = torch.eye(trained) if trained == given else torch.full((trained, given), 1 / given)
    alone = [row.expand(trained, -1) for row in torch.eye(given)] if 1 < given <= settings.most_channels else []
    return [sign * mapping for mapping in (whole, *alone) for sign in (1, -1)]
