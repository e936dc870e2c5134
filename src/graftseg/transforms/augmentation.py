"""Data augmentation: random affine transforms, elastic deformations and intensity changes.

`sampling.py` samples each crop's parameters with the functions here, and `resampling.py` applies them. The plan's table
`augmentation` has their strengths. See also `lesion_synthesis.py` and, for `adapt`, `domain_randomisation.py`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from graftseg.config.augmentation import Augmentation
from graftseg.transforms.randomness import RunGenerator

WARP_REACH = 2.5
"""No point moves by more than this many times `warp_px`."""

_CONTRAST_CHECK_GAMMA = 0.75  # part of the definition of the quality estimates that are stored

NONE = Augmentation(rotation_deg=0, zoom=0, mirror=False, intensity=0)


def random_affine(settings: Augmentation, rng: np.random.Generator) -> NDArray[np.float64]:
    """Sample the 2 x 2 matrix that takes a step (x, y) in the crop to a step in the slice."""
    angle = math.radians(rng.uniform(-1, 1) * settings.rotation_deg)
    scales = np.exp(settings.zoom * (rng.uniform(-1, 1) + rng.uniform(-0.4, 0.4, 2)))
    if settings.mirror and rng.random() < 0.5:
        scales[0] *= -1
    rotation = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    affine: NDArray[np.float64] = rotation * scales
    return affine


def random_warp(settings: Augmentation, rng: np.random.Generator) -> NDArray[np.float32]:
    """Sample the control points (2, 5, 5) of an elastic deformation. They are zeros if the crop gets none."""
    is_warped = settings.warp_px and rng.random() < settings.warp_probability
    return rng.standard_normal((2, 5, 5), np.float32) if is_warped else np.zeros((2, 5, 5), np.float32)


def displacement_fields(control_points: Tensor, settings: Augmentation, side_px: int) -> Tensor:
    """Interpolate control points to displacement fields (crops, side, side, 2), in a crop's pixels."""
    fields = F.interpolate(control_points, (side_px, side_px), mode="bicubic", align_corners=True)
    return fields.clamp_(-WARP_REACH, WARP_REACH).mul_(settings.warp_px).permute(0, 2, 3, 1)


@dataclass(frozen=True)
class IntensityChange:
    """One crop's intensity augmentation. `shifts` has one value per channel, and `noise` is a standard deviation."""

    gamma: float
    contrast: float
    shifts: NDArray[np.float64]
    noise: float

    @classmethod
    def sample(cls, settings: Augmentation, channels: int, rng: np.random.Generator) -> IntensityChange:
        gamma, contrast, shift = rng.uniform(-1, 1, 3) * settings.intensity * (0.35, 0.25, 0.25)
        channel_shifts = rng.normal(0, 0.1 * settings.intensity * (channels > 1), channels)
        noise = rng.uniform(0, 0.12) * settings.intensity if rng.random() < settings.noise_probability else 0
        return cls(math.exp(gamma), math.exp(contrast), shift + channel_shifts, noise)


def with_less_contrast(values: Tensor, darkest: Tensor) -> Tensor:
    """Apply a fixed gamma curve to normalised values, to test whether a mask depends on the contrast.

    The darkest value and 0 stay where they are. In CT, 0 is the structures' usual value, which no scanner moves.
    """
    span = (-darkest).clamp(min=1)
    return darkest + span * ((values - darkest).clamp(min=0) / span) ** _CONTRAST_CHECK_GAMMA


def change_intensity(planes: Tensor, changes: Sequence[IntensityChange], rng: RunGenerator) -> Tensor:
    """Apply one change to each crop of `planes` (crops, channels * slices, h, w)."""
    numbers = np.array([(change.gamma, change.contrast, change.noise, *change.shifts) for change in changes])
    gamma, contrast, noise, shifts = torch.from_numpy(numbers).to(planes)[..., None].tensor_split((1, 2, 3), 1)
    channels = planes.reshape(*shifts.shape[:2], -1)
    low, high = channels.aminmax(dim=2, keepdim=True)
    span = high - low + 1e-6
    # A power by way of the logarithm has vector instructions, which `pow` lacks for a tensor of exponents.
    curved = ((channels - low) / span).clamp_(min=1e-12).log_().mul_(gamma).exp_().mul_(span).add_(low)
    curved.mul_(contrast).add_(shifts)
    if any(change.noise for change in changes):
        curved.addcmul_(rng.noise(*curved.shape, device=curved.device), noise)
    return curved.view_as(planes)
