"""The segmentation loss: soft Dice plus cross-entropy, with one sigmoid per structure."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from graftseg.config.training import LossWeights
from graftseg.training.losses.distributed import mean_over_processes


def segmentation_loss(
    logits: Tensor, targets: Tensor, known: Tensor, weights: LossWeights, processes: int = 1
) -> Tensor:
    """Return the weighted sum of the soft Dice loss and the cross-entropy.

    The tensors are (batch, structures, ...). `known` is 0 where a label is unknown, and may be broadcast.
    Dice is per crop and structure, so a small lesion counts as much as a large one. A crop without the structure gets
    no Dice term. Its false positives are shared among the denominators of the crops that have the structure. The mean
    of this loss over several `processes` is the loss of all their crops in one batch.
    """
    intersection, predicted, labelled = overlap_counts(logits.sigmoid() * known, targets * known)
    present = labelled > 0
    sums = torch.stack([predicted * ~present, present]).sum(1)
    false_positives, crops_with = mean_over_processes(sums) * processes if processes > 1 else sums
    extra_false_positives = false_positives / crops_with.detach().clamp(min=1)
    dice_losses = 1 - (2 * intersection + 1) / (predicted + extra_false_positives + labelled + 1)
    dice: Tensor = (dice_losses * present).sum() * processes / crops_with.detach().sum().clamp(min=1)
    structures = logits.shape[1]
    # The mean over many structures is too weak for each of them, and their sum would outweigh the Dice loss.
    scale = max(1.5 * math.sqrt(structures), 0.75 * structures)
    cross_entropy = F.binary_cross_entropy_with_logits(logits, targets, known) * scale
    return weights.dice * dice + weights.cross_entropy * cross_entropy


def overlap_counts(predicted: Tensor, labelled: Tensor) -> Tensor:
    """Return the shared, predicted and labelled pixels of each crop and structure, as (3, batch, structures)."""
    return torch.stack([each.flatten(2).sum(2) for each in (predicted * labelled, predicted, labelled)])
