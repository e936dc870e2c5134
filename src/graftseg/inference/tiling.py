"""The sliding window within a slice: overlapping tiles. `sliding_window.py` slides along the scan."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from graftseg.networks.contract import STRIDE

Network = Callable[[Tensor, Tensor], Tensor]
"""A function from images and patch coordinates to logits, as `networks/contract.py` describes them."""

# Both are compiled into an exported ONNX graph. Attention's cost grows with the square of a tile's area.
TILE_TOKENS = 28
MARGIN_TOKENS = 2


def tiled_logits(network: Network, slices: Tensor, coordinates: Tensor) -> Tensor:
    """Return logits (batch, ..., H, W) for slices (batch, planes, H, W) with patch coordinates (H / 16, W / 16, 2)."""
    rows, columns = (spans(tokens, TILE_TOKENS, MARGIN_TOKENS) for tokens in coordinates.shape[:2])
    coordinates = coordinates.expand(len(slices), -1, -1, -1)
    if len(rows) == len(columns) == 1:
        return network(slices, coordinates)
    strips = []
    for seen_rows, kept_rows in rows:
        tiles = []
        for seen_columns, kept_columns in columns:
            tile = slices[..., _pixels(seen_rows), _pixels(seen_columns)]
            logits = network(tile, coordinates[:, seen_rows, seen_columns])
            tiles.append(logits[..., _pixels(kept_rows), _pixels(kept_columns)])
        strips.append(torch.cat(tiles, -1))
    return torch.cat(strips, -2)


def spans(length: int, most: int, margin: int) -> list[tuple[slice, slice]]:
    """Split one axis into tiles. Return each tile's span, and the part of the tile that is kept, inside its margins."""
    count = 1 if length <= most else -(-length // (most - 2 * margin))
    found = []
    for start, stop in itertools.pairwise(length * index // count for index in range(count + 1)):
        first = max(start - margin, 0)
        found.append((slice(first, min(stop + margin, length)), slice(start - first, stop - first)))
    return found


def _pixels(tokens: slice) -> slice:
    return slice(tokens.start * STRIDE, tokens.stop * STRIDE)
