"""The vision transformer: one implementation for DINOv2, ViT and CLIP's image encoder."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from graftseg.config.sources import Architecture
from graftseg.networks.contract import Encoder, Gating, project_channels
from graftseg.networks.lora import LoraLinear
from graftseg.networks.pretrained import Pretrained

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Queries, keys and values (batch, tokens, heads, head width) to the attended values, of the same shape."""


def _attend_to_all(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value).transpose(1, 2)


class Block(nn.Module):
    """A transformer block with LoRA on each of its linear layers."""

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        width = shape.width
        self.heads, self.quick_gelu = shape.heads, shape.quick_gelu
        self.attention_norm = nn.LayerNorm(width, shape.eps)
        self.query, self.key, self.value, self.out = (LoraLinear(width, width) for _ in range(4))
        self.attention_gain = nn.Parameter(torch.empty(width))
        self.ffn_norm = nn.LayerNorm(width, shape.eps)
        self.ffn_in = LoraLinear(width, shape.ffn_width)
        self.ffn_out = LoraLinear(shape.ffn_width, width)
        self.ffn_gain = nn.Parameter(torch.empty(width))

    def forward(self, tokens: Tensor, gate: Gating | None = None, attend: Attend = _attend_to_all) -> Tensor:
        """Apply attention (Eq. 3-4), then the FFN (Eq. 2), to (batch, tokens, width). Each is gated separately."""
        x = tokens.flatten(0, 1)
        normed = self.attention_norm(x)
        gates = gate(normed) if gate else None
        projected = (layer(normed, gates) for layer in (self.query, self.key, self.value))
        attended = attend(*(each.view(*tokens.shape[:2], self.heads, -1) for each in projected)).reshape(x.shape)
        x = torch.addcmul(x, self.out(attended, gates), self.attention_gain)
        normed = self.ffn_norm(x)
        gates = gate(normed) if gate else None
        hidden = self.ffn_in(normed, gates)
        hidden = hidden * torch.sigmoid(1.702 * hidden) if self.quick_gelu else F.gelu(hidden)
        return torch.addcmul(x, self.ffn_out(hidden, gates), self.ffn_gain).view_as(tokens)


class VisionTransformer(Encoder):
    """A frozen backbone. It shares the tensors that it is given, so building one is cheap."""

    def __init__(self, pretrained: Pretrained) -> None:
        super().__init__()
        self.architecture = shape = pretrained.architecture
        width, self._taps = shape.width, sorted({(shape.blocks + 1) // 2, shape.blocks})
        self.widths = [width] * len(self._taps)
        with torch.device("meta"):
            self.patch_weight = nn.Parameter(torch.empty(width, 3 * shape.patch_px**2))
            self.patch_bias = nn.Parameter(torch.empty(width))
            self.class_token = nn.Parameter(torch.empty(width))
            self.positions = nn.Parameter(torch.empty(shape.grid, shape.grid, width))
            self.input_norm = nn.LayerNorm(width, shape.eps) if shape.input_norm else nn.Identity()
            self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.blocks))
            self.output_norm = nn.LayerNorm(width, shape.eps)
        self.load_state_dict(pretrained.weights, assign=True)
        self.requires_grad_(False)

    def forward(
        self, images: Tensor, coordinates: Tensor, taps: Sequence[int], gate: Gating | None = None
    ) -> list[Tensor]:
        """Return the tokens (batch, 1 + rows * columns, width) after each block in `taps`, counted from 1.

        `images` are (batch, 3, rows * patch, columns * patch). `coordinates` (batch, rows, columns, 2) give each
        patch's x and y in its whole slice, from -1 to 1, so a crop keeps its position embedding.
        """
        batch, rows, columns, _ = coordinates.shape
        patch = self.architecture.patch_px
        patches = images.reshape(batch, 3, rows, patch, columns, patch).permute(0, 2, 4, 1, 3, 5)
        tokens = F.linear(patches.reshape(batch, rows * columns, -1), self.patch_weight, self.patch_bias)
        table = self.positions.permute(2, 0, 1)[None]
        positions = F.grid_sample(table, coordinates.flatten(1, 2)[None], padding_mode="border", align_corners=False)
        tokens = tokens + positions[0].permute(1, 2, 0)
        tokens = self.input_norm(torch.cat([self.class_token.expand(batch, 1, -1), tokens], 1))
        tapped = []
        for number, block in enumerate(self.blocks[: max(taps)], 1):
            tokens = block(tokens, gate)
            if number in taps:
                tapped.append(tokens)
        return tapped

    def feature_maps(
        self, images: Tensor, coordinates: Tensor, projection: Tensor, gate: Gating | None
    ) -> list[Tensor]:
        """Return the tokens of the middle block and of the last. The input is resized to this ViT's patch size."""
        (batch, rows, columns, _), patch = coordinates.shape, self.architecture.patch_px
        images = images.contiguous(memory_format=torch.channels_last)
        scaled = F.interpolate(images, (rows * patch, columns * patch), mode="bilinear")
        tapped = self(project_channels(scaled, projection), coordinates, self._taps, gate)
        return [
            F.layer_norm(tap[:, 1:], tap.shape[-1:]).view(batch, rows, columns, -1).movedim(-1, 1) for tap in tapped
        ]
