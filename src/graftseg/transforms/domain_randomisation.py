"""Random looks for a crop, so that only shape and place can tell its structures. Values are normalised ones."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_CONVOLUTION_WIDTHS = (1, 2, 2, 2, 1)
_LIMIT = 4.0


@dataclass(frozen=True)
class DomainRandomisation:
    """How far looks may stray. `inverted` and `by_structure` are shares of the crops.

    With `keeps_dark`, what is darkest stays so, as air does in CT, MRI and ultrasound alike.
    """

    inverted: float
    by_structure: float
    keeps_dark: bool

    def apply(self, planes: Tensor, labels: Tensor, darkest: float, rng: np.random.Generator) -> Tensor:
        """Planes (count, H, W), all changed in one way. `labels` (structures, H, W) are the middle slice's."""
        low, high = planes.aminmax()
        styled = (planes - low) / (high - low + 1e-6)
        if rng.random() < 0.5:
            styled = _curved(styled, rng).lerp(styled, rng.uniform(0, 0.5))
        if rng.random() < self.inverted:
            styled = 1 - styled
        if rng.random() < self.by_structure:
            styled = _by_structure(styled, labels, rng)
        if rng.random() < 0.5:
            styled = _convolved(styled, rng.random() < self.inverted, rng)
        if self.keeps_dark:
            lit = ((planes - darkest) / rng.uniform(0.2, 0.7)).clamp(0, 1)
            tissue = _standard(styled, lit) * rng.uniform(0.45, 1) + rng.uniform(-0.1, 0.8)
            styled = darkest + (tissue - darkest).clamp(min=0) * lit
        else:
            styled = _standard(styled) * (planes.std() + 0.05) + planes.mean()
        if rng.random() < 0.5:
            styled = _with_blobs(styled, 1 - labels.amax(0), darkest, rng)
        if rng.random() < 0.3:  # blurred, or sharpened
            styled = styled.lerp(_blurred(styled), rng.uniform(-1, 1))
        if rng.random() < 0.3:
            styled = styled + 0.3 * _field(3, styled, rng)
        if rng.random() < 0.3:
            styled = styled + _normal(rng, *styled.shape) * rng.uniform(0, 0.25)
        return styled.clamp(-_LIMIT, _LIMIT)


def _curved(values: Tensor, rng: np.random.Generator) -> Tensor:
    """Values from 0 to 1 through a random curve, which may change the order of tissues."""
    spans = int(rng.integers(3, 7))
    heights = rng.gamma(1.2, 1, spans + 1).cumsum() if rng.random() < 0.6 else rng.random(spans + 1)
    curved = np.interp(values.numpy(), np.linspace(0, 1, spans + 1), (heights - heights.min()) / np.ptp(heights))
    return torch.from_numpy(curved).float()


def _by_structure(values: Tensor, labels: Tensor, rng: np.random.Generator) -> Tensor:
    """Most structures get a brightness and a contrast of their own."""
    for mask in labels[labels.sum((1, 2)) > 4]:
        if rng.random() < 0.7:
            mean = (values.mean(0) * mask).sum() / mask.sum()
            change = (values - mean) * math.expm1(rng.uniform(-1.2, 0.3)) + rng.uniform(-0.25, 0.25)
            values = values + _blurred(mask[None]) * change
    return values


def _convolved(values: Tensor, may_invert: bool, rng: np.random.Generator) -> Tensor:
    """Blended with a small random network's output, which changes texture (Ouyang et al., 2022)."""
    plain = _standard(values)
    out = plain[:, None]
    for inputs, outputs in pairwise(_CONVOLUTION_WIDTHS):
        side = int(rng.choice([1, 3]))
        padded = F.pad(out, [side // 2] * 4, mode="replicate")
        out = F.conv2d(padded, _normal(rng, outputs, inputs, side, side), _normal(rng, outputs))
        out = F.leaky_relu(out) if outputs > 1 else _standard(out[:, 0])
    return plain.lerp(out if may_invert or (out * plain).sum() >= 0 else -out, rng.random())


def _with_blobs(values: Tensor, background: Tensor, darkest: float, rng: np.random.Generator) -> Tensor:
    """Even patches in the background stand in for what only the target shows, such as lung, bone and filled bowel."""
    for _ in range(rng.integers(1, 4)):
        knots = int(rng.choice([4, 6, 10, 18]))
        blobs = ((_field(knots, values, rng) - rng.uniform(0.7, 1.6)) * 200 / knots).sigmoid() * background
        filling = (values - values.mean()) * rng.uniform(0, 0.7) + rng.uniform(-1, 2.6)
        values = values.lerp(torch.full_like(values, darkest) if rng.random() < 0.4 else filling, blobs)
    return values


def _standard(values: Tensor, weights: Tensor | None = None) -> Tensor:
    weights = torch.ones_like(values) if weights is None else weights
    total = weights.sum() + 1
    centred = values - (values * weights).sum() / total
    return centred / ((centred.square() * weights).sum() / total + 1e-4).sqrt()


def _blurred(planes: Tensor) -> Tensor:
    return F.avg_pool2d(planes, 3, 1, 1, count_include_pad=False)


def _field(knots: int, like: Tensor, rng: np.random.Generator) -> Tensor:
    return F.interpolate(_normal(rng, 1, 1, knots, knots), like.shape[1:], mode="bicubic")[0]


def _normal(rng: np.random.Generator, *shape: int) -> Tensor:
    return torch.from_numpy(rng.standard_normal(shape, np.float32))
