"""What the training loop minimises. Training methods differ only in their objective."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from graftseg.config.training import LossWeights
from graftseg.networks.contract import NetworkSpec
from graftseg.networks.segmenter import Segmenter
from graftseg.runtime.devices import Compute
from graftseg.training.losses.prototypes import Dictionary, class_masks, prototypes

_KEPT_PROTOTYPES = 16  # of each class


def new_prototype_bank(spec: NetworkSpec) -> Dictionary:
    """Return an empty dictionary for the prototypes that an expert stores."""
    return Dictionary(spec.heads + 1, _KEPT_PROTOTYPES, spec.recipe.decoder.widths[0])


@dataclass
class Objective(ABC):
    """A network with its loss.

    `prototype_bank` holds the prototypes of the latest labelled crops. `checkpointed` holds the modules, besides the
    network, that a checkpoint saves.
    """

    network: Segmenter
    weights: LossWeights
    compute: Compute

    def __post_init__(self) -> None:
        self.prototype_bank = new_prototype_bank(self.network.spec).to(self.compute.device)
        self.checkpointed = nn.ModuleDict({"memory": self.prototype_bank})

    @abstractmethod
    def loss(self, done: float) -> Tensor:
        """Return the loss on a new batch. `done` is the share of training that is finished."""

    def validate(self) -> float | None:
        """Return the Dice in percent on a few held-out crops, or None if there are no such crops."""
        return None

    def logits_and_features(self, images: Tensor, coordinates: Tensor) -> tuple[Tensor, Tensor]:
        with self.compute.autocast():
            return self.network.logits_and_features(images, coordinates)

    @torch.no_grad()
    def store_prototypes(self, features: Tensor, targets: Tensor) -> None:
        """Add the prototypes of labelled crops to `prototype_bank`."""
        self.prototype_bank.add(prototypes(features.flatten(2).float(), class_masks(targets)))
