"""The router's description of a scan: the features of a few thumbnails, its modality and its sizes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from graftseg.networks.backbones.vit import VisionTransformer
from graftseg.networks.contract import patch_coordinates
from graftseg.scans import Scan
from graftseg.scans.modality import acquired_axis, is_hounsfield, sample
from graftseg.store.records import Size
from graftseg.transforms.preprocessing import SOFT_TISSUE, normalised

# Stored supports were made with these values, so changing one needs a new method name in the recipe.
_DEPTHS = (0.3, 0.5, 0.7)
_SIDE_PX = 224
_TOKENS = 8
_BLANK = 0.03
_GREY = 0.02  # JPEG's tints and a scanner's coloured captions do not make a colour image


@dataclass(frozen=True)
class ScanMetadata:
    """Whether a scan is a CT in Hounsfield units, whether it is a colour image, and a volume's spacing and extent."""

    hounsfield: bool
    colour: bool
    sizes_mm: dict[Size, float]

    @classmethod
    def of(cls, scan: Scan) -> ScanMetadata:
        if scan.is_2d:
            values = np.stack([sample(channel) for channel in scan.pixels])
            return cls(False, bool(np.quantile(np.ptp(values, 0), 0.8) > _GREY * np.ptp(values)), {})
        axis = acquired_axis(scan)
        spacing, shape = list(scan.geometry.spacing_mm), list(scan.geometry.shape)
        gap, count = spacing.pop(axis), shape.pop(axis)
        pixel = math.sqrt(math.prod(spacing))
        sizes: dict[Size, float] = {"pixel": pixel, "field_of_view": pixel * math.sqrt(math.prod(shape))}
        if count > 1:
            sizes |= {"slice": gap, "length": gap * count}
        return cls(is_hounsfield(scan), False, sizes)


def thumbnails(scan: Scan, depths: Iterable[float] = _DEPTHS) -> Tensor:
    """Return thumbnails (slices, 3, side, side) at these shares of the scan's length, without blank borders."""
    axis = acquired_axis(scan)
    count, *size = np.moveaxis(scan.pixels[0], axis, 0).shape
    indices = sorted({int(depth * count) for depth in depths})
    windows = (SOFT_TISSUE if is_hounsfield(scan, c) else None for c in range(len(scan.pixels)))
    height, width = (min(side, _SIDE_PX * 3 // 2) for side in size)
    slices = normalised(scan, tuple(windows), axis, (height, width), indices)
    peaks = slices.amax((0, 1))
    filled = peaks >= peaks.min().lerp(peaks.max(), _BLANK)
    if peaks.min() <= slices.min().lerp(slices.max(), _BLANK):
        rows, columns = (slice(found[0], found[-1] + 1) for found in (filled.any(d).nonzero() for d in (1, 0)))
        slices = slices[..., rows, columns]
    coloured = F.adaptive_avg_pool3d(slices[:, None], (3, None, None))[:, 0]
    return resized(coloured, _SIDE_PX)


def resized(images: Tensor, side_px: int) -> Tensor:
    return F.interpolate(images, (side_px, side_px), mode="bilinear", antialias=True)


@dataclass(frozen=True)
class Features:
    """Unit vectors: `pooled` is the mean over a scan's thumbnails, and `slices` has one for each thumbnail."""

    pooled: Tensor
    slices: Tensor | None


@torch.no_grad()
def encode(images: Tensor, encoder: VisionTransformer, method: str, pooled_block: int | None = None) -> Features:
    """Return the features of a scan's thumbnails, from the frozen encoder in float32.

    Both features are mean tokens of the last block. Given a `pooled_block`, the pooled feature comes from that block,
    and each slice's feature joins the class token and the mean token of the encoder's output.
    """
    shape, device = encoder.architecture, encoder.class_token.device
    side = min(shape.grid, 16) if method == "nearest" else _TOKENS
    coordinates = patch_coordinates(side, side).expand(len(images), -1, -1, -1).to(device)
    outputs = encoder(resized(images, side * shape.patch_px).to(device), coordinates, [pooled_block or 0, shape.blocks])
    # Early blocks' class token says little, and its rare extremes would force a wide threshold.
    tokens = (
        encoder.output_norm(outputs[0][:, :1])
        if method == "nearest"
        else F.layer_norm(outputs[0][:, 1:], [shape.width])
    )
    slices = means = tokens.mean(1)
    if pooled_block:
        output = encoder.output_norm(outputs[1])
        slices = torch.cat([F.normalize(output[:, 0]), F.normalize(output[:, 1:].mean(1))], 1)
    return Features(F.normalize(means.mean(0), dim=0).cpu(), F.normalize(slices).cpu())
