"""Class prototypes, and the adaptation paper's two losses on them (Eq. 1-6).

Class 0 is the background. Embeddings are (batch, width, pixels) and `members` (batch, classes, pixels), with 1 where
a pixel is of a class. A pixel may be of none, if it is in doubt, or of several that are nested.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from graftseg.config.adaptation import PrototypeSettings


def members_of(probabilities: Tensor, confidence: float = 0.5) -> Tensor:
    """From chances (batch, structures, ..., H, W), for features with half of their rows and columns."""
    probabilities = probabilities.detach()[..., ::2, ::2].flatten(2)
    return torch.cat([probabilities.amax(1, keepdim=True) < 1 - confidence, probabilities > confidence], 1).float()


def prototypes(embedded: Tensor, members: Tensor) -> Tensor:
    """Eq. 1: each image's class means (batch, classes, width). Zeros where it lacks the class."""
    return members @ embedded.mT / members.sum(2, keepdim=True).clamp(min=1)


def similarity_loss(embedded: Tensor, members: Tensor, centres: Tensor) -> Tensor:
    """Eq. 2 plus Eq. 3, over the classes of each image, and averaged over the images."""
    present, directions = members.any(2), F.normalize(centres, dim=2)
    within = 1 - (prototypes(F.normalize(embedded, dim=1), members) * directions).sum(2)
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
        """(images, classes, width), as `prototypes` gives them."""
        joined = torch.cat([centres.transpose(0, 1).flip(1), self.entries], 1)
        order = joined.any(2).argsort(dim=1, descending=True, stable=True)[:, : self.entries.shape[1]]
        self.entries = joined.take_along_dim(order[..., None], 1)


def contrastive_loss(centres: Tensor, entries: Tensor, top_k: int, temperature: float) -> Tensor:
    """Eq. 4-6, averaged over the images. A class with no entry yet takes no part, and one with under k gives all."""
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
        """Only the source's prototypes enter the dictionary, and only after they have been scored against it."""
        settings, embedded = self.settings, embedded.flatten(2).float()
        members = members_of(logits.sigmoid(), 0.5 if is_source else settings.confidence)
        centres = prototypes(embedded, members)
        loss = settings.similarity * similarity_loss(embedded, members, centres)
        loss += settings.contrast * contrastive_loss(
            centres, self.dictionary.entries, settings.top_k, settings.temperature
        )
        if is_source:
            self.dictionary.add(centres)
        return loss * (done >= settings.warmup)


def _mean(values: Tensor, counted: Tensor) -> Tensor:
    """Over what is counted in each image, and then over the images."""
    return ((values * counted).flatten(1).sum(1) / counted.flatten(1).sum(1).clamp(min=1)).mean()
