"""What the training loop minimises. Ways of learning differ only in their objective."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from graftseg.config.training import LossWeights
from graftseg.networks.segmenter import Segmenter
from graftseg.runtime.devices import Compute
from graftseg.training.losses.prototypes import Dictionary, members_of, prototypes

KEPT_PROTOTYPES = 16


@dataclass
class Objective(ABC):
    """`memory` has the prototypes of the latest labelled crops. `carried` is what outlasts an interruption."""

    network: Segmenter
    weights: LossWeights
    compute: Compute
    memory: Dictionary = field(init=False)
    carried: nn.ModuleDict = field(init=False)

    def __post_init__(self) -> None:
        spec = self.network.spec
        self.memory = Dictionary(spec.heads + 1, KEPT_PROTOTYPES, spec.recipe.decoder.widths[0]).to(self.compute.device)
        self.carried = nn.ModuleDict({"memory": self.memory})

    @abstractmethod
    def loss(self, done: float) -> Tensor:
        """The loss on a fresh batch. `done` is the share of training that is behind us."""

    def validate(self) -> float | None:
        """A quick Dice in percent, on samples that are not trained on. None if there are none."""
        return None

    def logits_and_features(self, images: Tensor, coordinates: Tensor) -> tuple[Tensor, Tensor]:
        with self.compute.autocast():
            return self.network.logits_and_features(images, coordinates)

    @torch.no_grad()
    def remember(self, features: Tensor, targets: Tensor) -> None:
        self.memory.add(prototypes(features.flatten(2).float(), members_of(targets)))
