"""Class prototypes, and the adaptation paper's two losses on them (Eq. 1-6).

Class 0 is the background. Embeddings are (batch, width, pixels) and `masks` (batch, classes, pixels), with 1 where
a pixel belongs to a class. An uncertain pixel belongs to none, and one in nested structures to several.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from graftseg.config.adaptation import PrototypeSettings


def class_masks(probabilities: Tensor, confidence: float = 0.5) -> Tensor:
    """Return class masks from probabilities (batch, structures, ..., H, W), at half of their rows and columns."""
    probabilities = probabilities.detach()[..., ::2, ::2].flatten(2)
    return torch.cat([probabilities.amax(1, keepdim=True) < 1 - confidence, probabilities > confidence], 1).float()


def prototypes(embedded: Tensor, masks: Tensor) -> Tensor:
    """Return each image's class means (batch, classes, width), with zeros for a class that it lacks (Eq. 1)."""
    return masks @ embedded.mT / masks.sum(2, keepdim=True).clamp(min=1)


def similarity_loss(embedded: Tensor, masks: Tensor, centres: Tensor) -> Tensor:
    """Return Eq. 2 plus Eq. 3, over the classes of each image, and averaged over the images."""
    present, directions = masks.any(2), F.normalize(centres, dim=2)
    within = 1 - (prototypes(F.normalize(embedded, dim=1), masks) * directions).sum(2)
    pairs = (present[:, :, None] & present[:, None]).triu(1)
    return _mean(within, present) + _mean(1 + directions @ directions.mT, pairs)


class Dictionary(nn.Module):
    """The latest prototypes of each class. `entries` are (classes, size, width), newest first; zeros are no entry."""

    entries: Tensor

    def __init__(self, classes: int, size: int, width: int) -> None:
        super().__init__()
        self.register_buffer("entries", torch.zeros(classes, size, width))

    @torch.no_grad()
    def add(self, centres: Tensor) -> None:
        """Add prototypes (images, classes, width), and drop the oldest."""
        joined = torch.cat([centres.transpose(0, 1).flip(1), self.entries], 1)
        order = joined.any(2).argsort(dim=1, descending=True, stable=True)[:, : self.entries.shape[1]]
        self.entries = joined.take_along_dim(order[..., None], 1)


def contrastive_loss(centres: Tensor, entries: Tensor, top_k: int, temperature: float) -> Tensor:
    """Return Eq. 4-6, averaged over the images.

    A class with no entries yet is left out. A class with fewer than `top_k` uses all that it has.
    """
    filled = entries.any(2)
    cosines = torch.einsum("bmw,csw->bmcs", F.normalize(centres, dim=2), F.normalize(entries, dim=2))
    best = cosines.masked_fill(~filled, -2).topk(min(top_k, entries.shape[1]), 3).values
    scores = (best * (best > -2)).sum(3) / filled.sum(1).clamp(1, top_k) / temperature
    known = filled.any(1)
    losses = -scores.masked_fill(~known, -1e4).log_softmax(2).diagonal(dim1=1, dim2=2)
    return _mean(losses, centres.any(2) & known)


class PrototypeLoss(nn.Module):
    """The last two terms of Eq. 7, against one dictionary."""

    def __init__(self, settings: PrototypeSettings, structures: int, width: int) -> None:
        super().__init__()
        self.settings, self.dictionary = settings, Dictionary(structures + 1, settings.dictionary, width)

    def forward(self, embedded: Tensor, logits: Tensor, is_source: bool, done: float) -> Tensor:
        """Return the loss. Only the source's prototypes enter the dictionary, after they are scored against it."""
        settings, embedded = self.settings, embedded.flatten(2).float()
        masks = class_masks(logits.sigmoid(), 0.5 if is_source else settings.confidence)
        centres = prototypes(embedded, masks)
        loss = settings.similarity * similarity_loss(embedded, masks, centres)
        contrast = contrastive_loss(centres, self.dictionary.entries, settings.top_k, settings.temperature)
        loss += settings.contrast * contrast
        if is_source:
            self.dictionary.add(centres)
        return loss * (done >= settings.warmup)


def _mean(values: Tensor, counted: Tensor) -> Tensor:
    """Average over the counted values of each image, and then over the images."""
    return ((values * counted).flatten(1).sum(1) / counted.flatten(1).sum(1).clamp(min=1)).mean()
