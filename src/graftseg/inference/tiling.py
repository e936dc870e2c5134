"""Running a network over slices of any size."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from graftseg.labels.boxes import Box
from graftseg.networks.contract import STRIDE

Network = Callable[[Tensor, Tensor], Tensor]
"""Images and places to logits, as `Segmenter` has them."""

TILE_TOKENS = 28  # attention's cost grows with the square of a tile's area
MARGIN_TOKENS = 2


def tiled_logits(network: Network, slices: Tensor, coordinates: Tensor) -> Tensor:
    """Slices (batch, planes, H, W) and their places (H / 16, W / 16, 2) to logits (batch, ..., H, W)."""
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
    """Along one axis: what each tile sees, and the part of that which is kept, away from its cut edges."""
    count = 1 if length <= most else -(-length // (most - 2 * margin))
    found = []
    for start, stop in itertools.pairwise(length * index // count for index in range(count + 1)):
        first = max(start - margin, 0)
        found.append((slice(first, min(stop + margin, length)), slice(start - first, stop - first)))
    return found


def _pixels(tokens: slice) -> slice:
    return slice(tokens.start * STRIDE, tokens.stop * STRIDE)


Windows = dict[int, Box]
"""A run of slices by index, each with the rows and columns to look at."""
