"""What the router knows of a scan: a few thumbnails' features, its modality and its sizes."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from graftseg.inference.slicing import acquired_axis, is_hounsfield, normalised
from graftseg.networks.vit import VisionTransformer, even_places
from graftseg.scans import Scan
from graftseg.store.plan import View, Window
from graftseg.store.records import Size

# Stored supports were made with these values, so changing one needs a new method name in the recipe.
_DEPTHS = (0.3, 0.5, 0.7)
_TOKENS = 8
_SOFT_TISSUE = Window(low=-125, high=275, centre=20, spread=100)
_CLASS_WEIGHT = 8  # the class token of an early block varies this much less than the mean token
_RIDGE = 0.3


@dataclass(frozen=True)
class Traits:
    hounsfield: bool
    colour: bool
    sizes_mm: dict[Size, float]

    @classmethod
    def of(cls, scan: Scan) -> "Traits":
        if scan.is_picture:
            return cls(False, len(scan.pixels) > 1, {})
        axis = acquired_axis(scan)
        spacing, shape = list(scan.geometry.spacing_mm), list(scan.geometry.shape)
        gap, count = spacing.pop(axis), shape.pop(axis)
        pixel = math.sqrt(math.prod(spacing))
        sizes: dict[Size, float] = {"pixel": pixel, "field_of_view": pixel * math.sqrt(math.prod(shape))}
        if count > 1:
            sizes |= {"slice": gap, "length": gap * count}
        return cls(is_hounsfield(scan.pixels[0]), False, sizes)


def feature(scan: Scan, encoder: VisionTransformer, method: str) -> Tensor:
    """One vector for the scan, from the frozen encoder in float32. It is the same for every expert."""
    shape = encoder.architecture
    tokens = _TOKENS if method == "spread" else min(shape.grid, 16)
    axis = acquired_axis(scan)
    indices = sorted({int(depth * scan.geometry.shape[axis]) for depth in _DEPTHS})
    windows = (_SOFT_TISSUE if not scan.is_picture and is_hounsfield(c) else None for c in scan.pixels)
    side = tokens * shape.patch_px
    thumbnails = normalised(scan, View(windows=tuple(windows)), axis, (side, side), indices)
    coloured = F.adaptive_avg_pool3d(thumbnails[:, None], (3, side, side))[:, 0]
    places = even_places(tokens, tokens).expand(len(indices), -1, -1, -1)
    device = encoder.class_token.device
    with torch.no_grad():
        (out,) = encoder(coloured.to(device), places.to(device), [shape.blocks])
        if method == "nearest":
            return F.normalize(encoder.output_norm(out[:, 0]).mean(0), dim=0).cpu()
    out = F.layer_norm(out, out.shape[-1:]).cpu()
    first, rest = F.normalize(out[:, 0].mean(0), dim=0), F.normalize(out[:, 1:].mean((0, 1)), dim=0)
    return torch.cat([first * _CLASS_WEIGHT, rest])


def distance(features: Tensor, supports: Tensor, method: str) -> Tensor:
    """How far each of `features` (scans, width) lies from an expert's `supports` (supports, width).

    "nearest" is the paper's matching. "spread" measures from the supports' mean, and discounts the
    directions in which they differ among themselves: a Mahalanobis distance with a ridge, in its dual form.
    """
    features, supports = features.double(), supports.double()
    if method == "nearest":
        return torch.cdist(features, supports).amin(1)
    mean = supports.mean(0)
    features, supports = features - mean, supports - mean
    gram, overlaps = supports @ supports.T, supports @ features.T
    ridge = (_RIDGE * gram.diagonal().mean() + 1e-9) * torch.eye(len(gram))
    explained: Tensor = (overlaps * torch.linalg.solve(gram + ridge, overlaps)).sum(0)
    return (features.square().sum(1) - explained).clamp(min=0).sqrt()
