"""Synthetic lesions, planted inside their organ.

A few dozen scans hold too few lesions to show every size and place. These borrow a real lesion's contrast with
its organ, and nothing else.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from graftseg.config.preprocessing import Preprocessing

SHARE = 0.15
"""Of the crops. Many more teach the network to mark every faint spot."""

_REVERSED = 0.25  # a lesion that is darker than its organ in these scans can be brighter in the next
_LEAST_RADIUS_PX = 1.7
_MOST_RADIUS = 0.33  # of the side of a square with the organ's area in the crop


@dataclass(frozen=True)
class Lesion:
    """Indices of a structure, its `organ` and all that is `nested` there. `contrasts` are (examples, channels).

    It `is_guided` if nearly all cases that have it have the organ drawn too.
    """

    structure: int
    organ: int
    nested: list[int]
    contrasts: NDArray[np.float32]
    is_guided: bool

    def plant(self, planes: Tensor, labels: Tensor, preprocessing: Preprocessing, rng: np.random.Generator) -> None:
        """One to three blobs, in place, in planes (channels * slices, H, W) and labels (structures, drawn, H, W)."""
        room = (labels[self.organ] - labels[self.nested].amax(0)).clamp(min=0)
        inside = (room[len(room) // 2] > 0.99).nonzero()
        largest = _MOST_RADIUS * math.sqrt(len(inside))
        if largest <= _LEAST_RADIUS_PX:
            return
        size = (len(preprocessing.context_mm), *room.shape[1:])
        z = torch.tensor(preprocessing.context_mm).to(room)[:, None, None] / (preprocessing.pixel_mm or 1)
        y, x = torch.arange(size[1]).to(room)[:, None], torch.arange(size[2]).to(room)
        bumps = 1 + 0.2 * _texture(size, 6, rng).to(room) + 0.15 * _texture(size, 14, rng).to(room)
        depths = []  # in pixels, below each blob's surface
        for row, column in inside[rng.integers(len(inside), size=1 + rng.binomial(2, 0.5)).tolist()].tolist():
            radius = math.exp(rng.uniform(math.log(_LEAST_RADIUS_PX), math.log(largest)))
            tall, wide = np.exp(rng.uniform(-0.25, 0.25, 2))
            across = z + rng.uniform(-0.6, 0.6) * radius
            depths.append(radius * bumps - (across**2 + ((y - row) / tall) ** 2 + ((x - column) / wide) ** 2).sqrt())
        depth = torch.stack(depths).amax(0)
        mottled = 1 + rng.uniform(0, 0.25) * _texture(size, 4, rng).to(room)
        blobs = (depth / rng.uniform(0.3, 1)).sigmoid() * room * mottled
        contrast = torch.from_numpy(rng.choice(self.contrasts)).to(room) * rng.uniform(0.8, 1.3)
        if len(self.nested) == 1 and rng.random() < _REVERSED:  # of several kinds, the sign may tell which it is
            contrast = -contrast
        planes += (contrast[:, None, None, None] * blobs).flatten(0, 1)
        shown = depth if preprocessing.slab else depth[len(depth) // 2]
        labels[self.structure] += (shown + 0.5).clamp(0, 1) * room


def _texture(size: Sequence[int], grain_px: int, rng: np.random.Generator) -> Tensor:
    coarse = rng.standard_normal((1, 1, 2 + size[0] // 4, *(2 + side // grain_px for side in size[1:])), np.float32)
    return F.interpolate(torch.from_numpy(coarse), tuple(size), mode="trilinear")[0, 0]
