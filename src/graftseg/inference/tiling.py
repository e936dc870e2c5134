"""Running a network over slices of any size."""

import itertools

import torch
from torch import Tensor

from graftseg.networks.segmenter import STRIDE, Segmenter

_TILE_TOKENS = 28  # attention's cost grows with the square of a tile's area
_MARGIN_TOKENS = 2


def tiled_logits(network: Segmenter, slices: Tensor, places: Tensor) -> Tensor:
    """Slices (batch, planes, H, W) and their places (H / 16, W / 16, 2) to logits (batch, structures, H, W)."""
    rows, columns, _ = places.shape
    places = places.expand(len(slices), -1, -1, -1)
    strips = []
    for seen_rows, kept_rows in _spans(rows):
        tiles = []
        for seen_columns, kept_columns in _spans(columns):
            tile = slices[..., _pixels(seen_rows), _pixels(seen_columns)]
            logits = network(tile, places[:, seen_rows, seen_columns])
            tiles.append(logits[..., _pixels(kept_rows), _pixels(kept_columns)])
        strips.append(torch.cat(tiles, 3))
    return torch.cat(strips, 2)


def _spans(tokens: int) -> list[tuple[slice, slice]]:
    """Along one axis: what each tile sees, and the part of that which is kept, away from its cut edges."""
    count = 1 if tokens <= _TILE_TOKENS else -(-tokens // (_TILE_TOKENS - 2 * _MARGIN_TOKENS))
    spans = []
    for start, stop in itertools.pairwise(tokens * index // count for index in range(count + 1)):
        first = max(start - _MARGIN_TOKENS, 0)
        spans.append((slice(first, min(stop + _MARGIN_TOKENS, tokens)), slice(start - first, stop - first)))
    return spans


def _pixels(tokens: slice) -> slice:
    return slice(tokens.start * STRIDE, tokens.stop * STRIDE)
