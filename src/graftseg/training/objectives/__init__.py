"""What the training loop minimises. Ways of learning differ only in their objective."""

from typing import Protocol

from torch import Tensor


class Objective(Protocol):
    def loss(self) -> Tensor:
        """The loss on a fresh batch."""

    def validate(self) -> float | None:
        """A quick Dice in percent, on samples that are not trained on. None if there are none."""
