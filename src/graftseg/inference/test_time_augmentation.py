"""The ways in which a network can be shown the same slices. Its answers to several are averaged."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from graftseg.config.plan import View
from graftseg.inference.tiling import Network, tiled_logits
from graftseg.labels.boxes import Box
from graftseg.networks.backbones.vit import even_places
from graftseg.networks.segmenter import STRIDE, whole_tokens

# Zooms that training always covers, each at two places against the grid of tokens.
_BEST = ((1, 0), (1, 8), (0.88, 4), (0.88, 12), (1.14, 4), (1.14, 12))


@dataclass(frozen=True)
class Look:
    """`flip` lists the axes to mirror, and `shift_px` moves the slices down and across, by less than a token."""

    flip: tuple[int, ...] = ()
    zoom: float = 1
    shift_px: int = 0

    def logits(self, network: Network, planes: Tensor, window: Box, slice_px: tuple[int, ...]) -> Tensor:
        """For planes (batch, planes, h, w), which are that `window` of their slices, and back on their grid."""
        shift, (height, width) = self.shift_px, planes.shape[2:]
        padded = F.pad(planes, (shift, STRIDE - shift) * 2) if shift else planes
        size = padded.shape[2:]
        shown = _resized(padded, (whole_tokens(size[0] * self.zoom), whole_tokens(size[1] * self.zoom)))
        corner = torch.tensor([span.start - shift for span in window])
        half, whole = torch.tensor(size) / 2, torch.tensor(slice_px)
        reach, centre = (2 * half / whole).flip(0), (2 * (corner + half) / whole - 1).flip(0)
        places = even_places(*(side // STRIDE for side in shown.shape[2:])) * reach + centre
        logits = self._flipped(tiled_logits(network, self._flipped(shown), places.to(planes.device)))
        return _resized(logits, size)[..., shift : shift + height, shift : shift + width]

    def _flipped(self, maps: Tensor) -> Tensor:
        return maps.flip(self.flip) if self.flip else maps


def usual_looks(view: View) -> list[Look]:
    return [Look(flip) for flip in view.flips]


def best_looks(view: View, may_mirror: bool) -> list[Look]:
    """Mirroring is safe only where training was mirrored, since it swaps a left organ for a right one."""
    flips = dict.fromkeys([*view.flips, *([(-1,)] * may_mirror)])
    return [Look(flip, zoom, shift_px) for flip in flips for zoom, shift_px in _BEST]


def _resized(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    if maps.shape[-2:] == size:
        return maps
    resized: Tensor = F.interpolate(maps.flatten(1, -3), size, mode="bilinear")
    return resized.view(*maps.shape[:-2], *size)
