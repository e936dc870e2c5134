"""A pretrained 2D Swin transformer, inflated to volumes.

Every kernel is repeated along the depth and divided by its repeats, so a stack of equal slices gives the
features that the 2D network gives one of them. Such a kernel is a mean over depth and then the 2D kernel,
which is how it is computed: the stored weights stay the checkpoint's own.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from graftseg.config.sources import Architecture
from graftseg.networks.backbones.vit import Block
from graftseg.networks.contract import Encoder, Gating, project_channels
from graftseg.networks.pretrained import Pretrained

_WINDOW_SLICES = 4
_DEPTH_PENALTY = 0.5  # on the attention logit, for each slice between two tokens; the 2D bias table has no depth


class SwinBlock(Block):
    """A block that attends within windows. Every second block shifts them by half."""

    def __init__(self, shape: Architecture, is_shifted: bool) -> None:
        super().__init__(shape)
        self.side, self.is_shifted = shape.grid, is_shifted
        self.position_bias = nn.Parameter(torch.empty((2 * shape.grid - 1) ** 2, shape.heads))

    def attend_in_windows(self, size: Sequence[int], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attend among tokens on a grid of `size`. All tensors are (batch, tokens, heads, head width)."""
        window = [min(side, most) for side, most in zip(size, (_WINDOW_SLICES, self.side, self.side), strict=True)]
        shifts = [w // 2 * (self.is_shifted and side > w) for side, w in zip(size, window, strict=True)]
        members, regions = (each.to(query.device) for each in _windows(size, window, shifts))
        mask = torch.where((regions[:, :, None] == regions[:, None])[:, None], self._bias(window), -math.inf)
        taken = members.clamp(min=0)  # padding repeats a token, in a region of its own
        query, key, value = (each[:, taken].transpose(2, 3).flatten(1, 2) for each in (query, key, value))
        attended = F.scaled_dot_product_attention(query, key, value, mask.flatten(0, 1)[None].to(query.dtype))
        back = members.flatten().argsort()[-math.prod(size) :]
        return torch.unflatten(attended, 1, (-1, self.heads)).transpose(2, 3).flatten(1, 2).index_select(1, back)

    def _bias(self, window: Sequence[int]) -> Tensor:
        """Return the relative position bias (heads, tokens, tokens) within one window."""
        coordinates = torch.cartesian_prod(*(torch.arange(side, device=self.position_bias.device) for side in window))
        z, y, x = (coordinates[:, None] - coordinates).unbind(-1)
        bias = self.position_bias[(y + self.side - 1) * (2 * self.side - 1) + x + self.side - 1]
        return bias.permute(2, 0, 1) - _DEPTH_PENALTY * z.abs()


def _windows(size: Sequence[int], window: Sequence[int], shifts: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return each token's index, or -1 for padding, and its region. Both are (windows, tokens in a window).

    Tokens that a shift pushes off the start join the last window, where they attend only within their own region.
    """
    indices = torch.arange(math.prod(size)).view(*size)
    z, y, x = (torch.arange(side) < shift for side, shift in zip(size, shifts, strict=True))
    regions = 4 * z[:, None, None] + 2 * y[:, None] + x
    padding = [gap for side, w in zip(size[::-1], window[::-1], strict=True) for gap in (0, -side % w)]
    both = F.pad(torch.stack([indices, regions]), padding, value=-1).roll([-shift for shift in shifts], (1, 2, 3))
    for axis, side in enumerate(window, 1):
        both = both.unfold(axis, side, side)
    members, regions = both.reshape(2, -1, math.prod(window))
    return members, regions


class Merging(nn.Module):
    """Joins 2 x 2 x 2 tokens into one of twice the width."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * width, eps)
        self.reduction = nn.Linear(4 * width, 2 * width, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """Halve each side of (batch, D, H, W, width), rounding up."""
        tokens = F.pad(_paired(tokens, 1), (0, 0, 0, tokens.shape[3] % 2, 0, tokens.shape[2] % 2))
        corners = [tokens[:, :, row::2, column::2] for column in (0, 1) for row in (0, 1)]
        merged: Tensor = self.reduction(self.norm(torch.cat(corners, -1)))
        return merged


def _paired(values: Tensor, axis: int) -> Tensor:
    """Average neighbouring slices in pairs. An odd last slice stays as it is."""
    if values.shape[axis] % 2:
        values = torch.cat([values, values.narrow(axis, -1, 1)], axis)
    return torch.unflatten(values, axis, (-1, 2)).mean(axis + 1)


class SwinTransformer(Encoder):
    """A frozen backbone, which shares the tensors that it is given."""

    def __init__(self, pretrained: Pretrained) -> None:
        super().__init__()
        self.architecture = shape = pretrained.architecture
        self.widths = [shape.width << stage for stage in range(len(shape.stages))]
        with torch.device("meta"):
            self.patch_weight = nn.Parameter(torch.empty(shape.width, 3 * shape.patch_px**2))
            self.patch_bias = nn.Parameter(torch.empty(shape.width))
            self.input_norm = nn.LayerNorm(shape.width, shape.eps)
            self.blocks = nn.ModuleList(
                SwinBlock(shape.at_stage(stage), bool(index % 2))
                for stage, count in enumerate(shape.stages)
                for index in range(count)
            )
            self.merges = nn.ModuleList(Merging(width, shape.eps) for width in self.widths[:-1])
        self.load_state_dict(pretrained.weights, assign=True)
        self.requires_grad_(False)

    def forward(self, images: Tensor, gate: Gating | None = None) -> list[Tensor]:
        """Map images (batch, 3, D, H, W) to each stage's tokens (batch, d, h, w, width), the first at D/2, H/4, W/4."""
        patch = self.architecture.patch_px
        patches = _paired(images, 2).unfold(3, patch, patch).unfold(4, patch, patch).movedim(1, 4).flatten(4)
        tokens = self.input_norm(F.linear(patches, self.patch_weight, self.patch_bias))
        blocks, stages = iter(self.blocks), []
        for count, merge in zip(self.architecture.stages, [nn.Identity(), *self.merges], strict=True):
            tokens = merge(tokens)
            for _, block in zip(range(count), blocks, strict=False):
                assert isinstance(block, SwinBlock)
                attend = partial(block.attend_in_windows, tokens.shape[1:4])
                tokens = block(tokens.flatten(1, 3), gate, attend).view_as(tokens)
            stages.append(tokens)
        return stages

    def feature_maps(
        self, images: Tensor, coordinates: Tensor, projection: Tensor, gate: Gating | None
    ) -> list[Tensor]:
        """Return the tokens of each stage. Positions are relative, so the `coordinates` are not needed."""
        stages = self(project_channels(images.unflatten(1, (projection.shape[1], -1)), projection), gate)
        return [F.layer_norm(tokens, tokens.shape[-1:]).movedim(-1, 1) for tokens in stages]
