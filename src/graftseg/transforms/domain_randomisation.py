"""Domain randomisation: vary a normalised crop's appearance, so that only shape and position identify structures."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from graftseg.config.adaptation import RandomisationSettings
from graftseg.transforms.randomness import RunGenerator

_CONVOLUTION_WIDTHS = (1, 2, 2, 2, 1)
_LIMIT = 4.0


@dataclass(frozen=True)
class DomainRandomisation:
    """With `keeps_dark`, the darkest pixels stay dark, as air does in CT, MRI and ultrasound alike."""

    settings: RandomisationSettings
    keeps_dark: bool

    def apply(self, planes: Tensor, labels: Tensor, darkest: float, rng: RunGenerator) -> Tensor:
        """Change all `planes` (count, H, W) in one way. `labels` (structures, H, W) are those of the middle slice."""
        settings, (low, high) = self.settings, planes.aminmax()
        values = (planes - low) / (high - low + 1e-6)
        if rng.random() < settings.appearance_probability:
            values = _random_curve(values, rng).lerp(values, rng.uniform(0, 0.5))
        if rng.random() < settings.inversion_probability:
            values = 1 - values
        if rng.random() < settings.structure_probability:
            values = _random_structure_contrast(values, labels, rng)
        if rng.random() < settings.appearance_probability:
            values = _random_convolution(values, rng.random() < settings.inversion_probability, rng)
        if self.keeps_dark:
            is_tissue = ((planes - darkest) / rng.uniform(0.2, 0.7)).clamp(0, 1)
            tissue = _standardised(values, is_tissue) * rng.uniform(0.45, 1) + rng.uniform(-0.1, 0.8)
            values = darkest + (tissue - darkest).clamp(min=0) * is_tissue
        else:
            values = _standardised(values) * (planes.std() + 0.05) + planes.mean()
        if rng.random() < settings.appearance_probability:
            values = _random_blobs(values, 1 - labels.amax(0), darkest, rng)
        if rng.random() < settings.artefact_probability:  # blurring or sharpening
            values = values.lerp(_blurred(values), rng.uniform(-1, 1))
        if rng.random() < settings.artefact_probability:  # a bias field
            values = values + 0.3 * _smooth_field(3, values, rng)
        if rng.random() < settings.artefact_probability:  # noise
            values = values + rng.noise(*values.shape) * rng.uniform(0, 0.25)
        return values.clamp(-_LIMIT, _LIMIT)


def _random_curve(values: Tensor, rng: RunGenerator) -> Tensor:
    """Map values from 0 to 1 through a random piecewise linear curve, which may change the order of tissues."""
    spans = int(rng.integers(3, 7))
    heights = rng.gamma(1.2, 1, spans + 1).cumsum() if rng.random() < 0.6 else rng.random(spans + 1)
    curved = np.interp(values.numpy(), np.linspace(0, 1, spans + 1), (heights - heights.min()) / np.ptp(heights))
    return torch.from_numpy(curved).float()


def _random_structure_contrast(values: Tensor, labels: Tensor, rng: RunGenerator) -> Tensor:
    """Give most structures a brightness and a contrast of their own."""
    for mask in labels[labels.sum((1, 2)) > 4]:
        if rng.random() < 0.7:
            mean = (values.mean(0) * mask).sum() / mask.sum()
            change = (values - mean) * math.expm1(rng.uniform(-1.2, 0.3)) + rng.uniform(-0.25, 0.25)
            values = values + _blurred(mask[None]) * change
    return values


def _random_convolution(values: Tensor, may_invert: bool, rng: RunGenerator) -> Tensor:
    """Blend in the output of a small random network, which changes the texture (Ouyang et al., 2022)."""
    original = _standardised(values)
    out = original[:, None]
    for inputs, outputs in pairwise(_CONVOLUTION_WIDTHS):
        side = int(rng.choice([1, 3]))
        padded = F.pad(out, [side // 2] * 4, mode="replicate")
        out = F.conv2d(padded, rng.noise(outputs, inputs, side, side), rng.noise(outputs))
        out = F.leaky_relu(out) if outputs > 1 else _standardised(out[:, 0])
    return original.lerp(out if may_invert or (out * original).sum() >= 0 else -out, rng.random())


def _random_blobs(values: Tensor, background: Tensor, darkest: float, rng: RunGenerator) -> Tensor:
    """Add uniform blobs to the background, for what only the target shows, such as lung, bone and filled bowel."""
    for _ in range(rng.integers(1, 4)):
        control_points = int(rng.choice([4, 6, 10, 18]))
        blobs = (
            (_smooth_field(control_points, values, rng) - rng.uniform(0.7, 1.6)) * 200 / control_points
        ).sigmoid() * background
        filling = (values - values.mean()) * rng.uniform(0, 0.7) + rng.uniform(-1, 2.6)
        values = values.lerp(torch.full_like(values, darkest) if rng.random() < 0.4 else filling, blobs)
    return values


def _standardised(values: Tensor, weights: Tensor | None = None) -> Tensor:
    weights = torch.ones_like(values) if weights is None else weights
    total = weights.sum() + 1
    centred = values - (values * weights).sum() / total
    return centred / ((centred.square() * weights).sum() / total + 1e-4).sqrt()


def _blurred(planes: Tensor) -> Tensor:
    return F.avg_pool2d(planes, 3, 1, 1, count_include_pad=False)


def _smooth_field(control_points: int, like: Tensor, rng: RunGenerator) -> Tensor:
    return F.interpolate(rng.noise(1, 1, control_points, control_points), like.shape[1:], mode="bicubic")[0]
