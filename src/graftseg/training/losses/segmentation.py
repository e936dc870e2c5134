"""The segmentation loss: soft Dice plus cross-entropy, with one sigmoid per structure."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from graftseg.config.training import LossWeights
from graftseg.training.losses.distributed import mean_over_processes


def segmentation_loss(logits: Tensor, targets: Tensor, known: Tensor, weights: LossWeights, members: int = 1) -> Tensor:
    """All are (batch, structures, ...); `known` is 0 where a label is unknown, and may be broadcast.

    Dice is per crop and structure, so a small lesion counts as much as a large one. A crop without the
    structure has no overlap to gain: what is predicted there is charged to the crops that have it. The mean
    of this loss over a team's `members` is that of all their crops in one batch.
    """
    shared, predicted, labelled = overlap_counts(logits.sigmoid() * known, targets * known)
    present = labelled > 0
    sums = torch.stack([predicted * ~present, present]).sum(1)
    false_positives, holders = mean_over_processes(sums) * members if members > 1 else sums
    misses = 1 - (2 * shared + 1) / (predicted + false_positives / holders.detach().clamp(min=1) + labelled + 1)
    dice: Tensor = (misses * present).sum() * members / holders.detach().sum().clamp(min=1)
    structures = logits.shape[1]
    # The mean over structures thins out as they get more; their whole sum would drown the Dice.
    scale = max(1.5 * math.sqrt(structures), 0.75 * structures)
    cross_entropy = F.binary_cross_entropy_with_logits(logits, targets, known) * scale
    return weights.dice * dice + weights.cross_entropy * cross_entropy


def overlap_counts(predicted: Tensor, labelled: Tensor) -> Tensor:
    return torch.stack([each.flatten(2).sum(2) for each in (predicted * labelled, predicted, labelled)])
