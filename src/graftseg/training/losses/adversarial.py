"""Least-squares adversarial losses (Mao et al., 2017)."""

from torch import Tensor


def least_squares(scores: Tensor, target: float) -> Tensor:
    return (scores - target).square().mean()


def discriminator_loss(real: Tensor, fake: Tensor) -> Tensor:
    return (least_squares(real, 1) + least_squares(fake, 0)) / 2
