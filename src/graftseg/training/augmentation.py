"""Random changes of pose, shape and tone. Drawing them is apart from applying them."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from graftseg.store.plan import Augmentation

WARP_REACH = 2.5
"""No point moves by more than this many times `warp_px`."""

NONE = Augmentation(rotation_deg=0, zoom=0, mirror=False, tone=0)


def draw_pose(strength: Augmentation, rng: np.random.Generator) -> NDArray[np.float64]:
    """The 2 x 2 matrix that takes a step (x, y) in the crop to a step in the slice."""
    angle = math.radians(rng.uniform(-1, 1) * strength.rotation_deg)
    scales = np.exp(strength.zoom * (rng.uniform(-1, 1) + rng.uniform(-0.4, 0.4, 2)))
    if strength.mirror and rng.random() < 0.5:
        scales[0] *= -1
    turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    pose: NDArray[np.float64] = turn * scales
    return pose


def draw_warp(strength: Augmentation, side_px: int, rng: np.random.Generator) -> Tensor | None:
    """A smooth displacement (side, side, 2) in the crop's pixels, or None."""
    if not strength.warp_px or rng.random() > 0.6:
        return None
    knots = torch.from_numpy(rng.standard_normal((1, 2, 5, 5), np.float32))
    field = F.interpolate(knots, (side_px, side_px), mode="bicubic", align_corners=True)[0]
    return field.clamp_(-WARP_REACH, WARP_REACH).mul_(strength.warp_px).permute(1, 2, 0)


@dataclass(frozen=True)
class Tone:
    """`shifts` has one value per channel, and `noise` is a standard deviation."""

    gamma: float
    contrast: float
    shifts: Tensor
    noise: float

    @classmethod
    def draw(cls, strength: Augmentation, channels: int, rng: np.random.Generator) -> "Tone":
        gamma, contrast, shift = rng.uniform(-1, 1, 3) * strength.tone * (0.35, 0.25, 0.25)
        tints = rng.normal(0, 0.1 * strength.tone * (channels > 1), channels)
        noise = rng.uniform(0, 0.12) * strength.tone if rng.random() < 0.15 else 0
        return cls(math.exp(gamma), math.exp(contrast), torch.tensor(shift + tints).float(), noise)

    def apply(self, planes: Tensor) -> Tensor:
        """(planes, h, w), with each channel's slices side by side."""
        channels = planes.reshape(len(self.shifts), -1)
        low, high = channels.aminmax(dim=1, keepdim=True)
        span = high - low + 1e-6
        curved = ((channels - low) / span).pow_(self.gamma).mul_(span).add_(low)
        toned = curved.mul_(self.contrast).add_(self.shifts[:, None].to(planes)).view_as(planes)
        return toned.add_(torch.randn(toned.shape).to(toned), alpha=self.noise) if self.noise else toned
