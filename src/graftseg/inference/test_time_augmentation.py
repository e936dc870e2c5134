"""Test-time augmentation: the network runs on mirrored, zoomed and shifted slices, and its logits are averaged."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from graftseg.config.plan import Plan
from graftseg.inference.tiling import Network, tiled_logits
from graftseg.labels.boxes import Box
from graftseg.networks.contract import STRIDE, patch_coordinates, round_to_stride


@dataclass(frozen=True)
class TtaTransform:
    """One transform. `flip` lists the axes to mirror, and `shift_px` moves slices by less than a token both ways."""

    flip: tuple[int, ...] = ()
    zoom: float = 1
    shift_px: int = 0

    def logits(self, network: Network, planes: Tensor, region: Box, slice_px: tuple[int, ...]) -> Tensor:
        """Transform `planes` (batch, planes, h, w), run the network, and return its logits with the transform undone.

        The planes are that `region` of slices whose whole size is `slice_px`.
        """
        shift, (height, width) = self.shift_px, planes.shape[2:]
        padded = F.pad(planes, (shift, STRIDE - shift) * 2) if shift else planes
        size = padded.shape[2:]
        zoomed = resized_maps(padded, (round_to_stride(size[0] * self.zoom), round_to_stride(size[1] * self.zoom)))
        corner = torch.tensor([span.start - shift for span in region])
        half, whole = torch.tensor(size) / 2, torch.tensor(slice_px)
        scale, centre = (2 * half / whole).flip(0), (2 * (corner + half) / whole - 1).flip(0)
        coordinates = patch_coordinates(*(side // STRIDE for side in zoomed.shape[2:])) * scale + centre
        logits = self._flipped(tiled_logits(network, self._flipped(zoomed), coordinates.to(planes.device)))
        return resized_maps(logits, size)[..., shift : shift + height, shift : shift + width]

    def _flipped(self, maps: Tensor) -> Tensor:
        return maps.flip(self.flip) if self.flip else maps


def tta_transforms(plan: Plan, is_best: bool = False) -> list[TtaTransform]:
    """Return the plan's flips or, for the best quality, each of them at several zooms and shifts.

    The default zooms are ones that training always covers, each at two offsets against the grid of tokens.
    Mirroring swaps a left organ for a right one, so it is added only where training was mirrored.
    """
    if not is_best:
        return [TtaTransform(flip) for flip in plan.inference.flips]
    flips = dict.fromkeys([*plan.inference.flips, *([(-1,)] * plan.augmentation.mirror)])
    return [TtaTransform(flip, zoom, shift_px) for flip in flips for zoom, shift_px in plan.inference.zooms_and_shifts]


def resized_maps(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    """Resize maps (batch, ..., H, W) bilinearly to the height and width in `size`."""
    if maps.shape[-2:] == size:
        return maps
    resized: Tensor = F.interpolate(maps.flatten(1, -3), size, mode="bilinear")
    return resized.view(*maps.shape[:-2], *size)
