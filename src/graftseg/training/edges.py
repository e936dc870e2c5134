"""How well outlines follow the edges of an image."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F


def edge_alignment(image: Tensor, masks: Tensor) -> float:
    """Return the mean squared cosine between the masks' outlines and the image's edges, whatever their contrast.

    Unrelated outlines give 0.5. `image` is (channels, H, W), and `masks` (structures, H, W).
    """

    def structure_tensor(maps: Tensor) -> Tensor:
        down, across = torch.gradient(F.avg_pool2d(maps, 3, 1, 1, count_include_pad=False), dim=(1, 2))
        return torch.stack([down * down, across * across, math.sqrt(2) * down * across]).sum(1)

    edges, outlines = structure_tensor(image), structure_tensor(masks)
    flat = 1e-6  # where the image has no edge, any direction is as good as another
    edges[:2] += flat
    return float((edges / edges[:2].sum(0) * outlines).sum() / (outlines[:2].sum() + flat))
