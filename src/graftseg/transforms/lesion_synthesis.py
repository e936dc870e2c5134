"""Lesion synthesis: artificial lesions are painted inside their organ in a training crop.

A few dozen scans hold too few lesions to show every size and position. A synthetic lesion takes a real one's
contrast with its organ, and nothing else.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from graftseg.config.plan import Plan


@dataclass(frozen=True)
class Lesion:
    """A kind of lesion: the indices of its `structure`, of its `organ`, and of all that is `nested` in that organ.

    `contrasts` (examples, channels) are those of real lesions. `has_annotated_organ` is true if the organ is annotated
    in nearly all cases that have the lesion.
    """

    structure: int
    organ: int
    nested: list[int]
    contrasts: NDArray[np.float32]
    has_annotated_organ: bool

    def synthesise(self, planes: Tensor, labels: Tensor, plan: Plan, rng: np.random.Generator) -> None:
        """Paint one to three blobs into `planes` (channels * slices, H, W) and `labels` (structures, slices, H, W)."""
        preprocessing = plan.preprocessing
        healthy = (labels[self.organ] - labels[self.nested].amax(0)).clamp(min=0)
        inside = (healthy[len(healthy) // 2] > 0.99).nonzero()
        largest = plan.augmentation.lesion_most_radius * math.sqrt(len(inside))
        if largest <= plan.augmentation.lesion_least_radius_px:
            return
        size = (len(preprocessing.context_mm), *healthy.shape[1:])
        z = torch.tensor(preprocessing.context_mm).to(healthy)[:, None, None] / (preprocessing.pixel_mm or 1)
        y, x = torch.arange(size[1]).to(healthy)[:, None], torch.arange(size[2]).to(healthy)
        bumps = 1 + 0.2 * _texture(size, 6, rng).to(healthy) + 0.15 * _texture(size, 14, rng).to(healthy)
        depths = []  # in pixels, below each blob's surface
        for row, column in inside[rng.integers(len(inside), size=1 + rng.binomial(2, 0.5)).tolist()].tolist():
            radius = math.exp(rng.uniform(math.log(plan.augmentation.lesion_least_radius_px), math.log(largest)))
            tall, wide = np.exp(rng.uniform(-0.25, 0.25, 2))
            across = z + rng.uniform(-0.6, 0.6) * radius
            depths.append(radius * bumps - (across**2 + ((y - row) / tall) ** 2 + ((x - column) / wide) ** 2).sqrt())
        depth = torch.stack(depths).amax(0)
        mottled = 1 + rng.uniform(0, 0.25) * _texture(size, 4, rng).to(healthy)
        blobs = (depth / rng.uniform(0.3, 1)).sigmoid() * healthy * mottled
        contrast = torch.from_numpy(rng.choice(self.contrasts)).to(healthy) * rng.uniform(0.8, 1.3)
        # Where an organ has several kinds of lesion, the sign of the contrast may be what tells them apart.
        if len(self.nested) == 1 and rng.random() < plan.augmentation.lesion_inversion_probability:
            contrast = -contrast
        planes += (contrast[:, None, None, None] * blobs).flatten(0, 1)
        shown = depth if preprocessing.slab else depth[len(depth) // 2]
        labels[self.structure] += (shown + 0.5).clamp(0, 1) * healthy


def _texture(size: Sequence[int], grain_px: int, rng: np.random.Generator) -> Tensor:
    """Sample smooth noise of this `size` (slices, H, W), whose features are about `grain_px` wide."""
    coarse = rng.standard_normal((1, 1, 2 + size[0] // 4, *(2 + side // grain_px for side in size[1:])), np.float32)
    return F.interpolate(torch.from_numpy(coarse), tuple(size), mode="trilinear")[0, 0]
