"""What every network has in common: an encoder under a decoder, and the shape of its input.

A network takes images (batch, channels * slices, H, W), where H and W are multiples of `STRIDE`, and each patch's
coordinates (batch, H / STRIDE, W / STRIDE, 2). It returns logits (batch, heads, H, W) for the middle slice or, if
its input is a slab, (batch, heads, slices, H, W). The plan, the sampler and the sliding window follow `InputShape`.

To add a network, subclass `Decoder` in one file of `decoders/`, and list it in `decoders.DECODERS`. A recipe then
names it as `decoder.kind`, and tests/networks/test_contract.py tests every built-in recipe.

To add a backbone that is a ViT or a Swin, set `backbone.name` in a recipe; a Swin needs `base = "swin-moe"`. If its
tensors have other names, add a `_Naming` in `backbones/checkpoints.py`. Another architecture needs a subclass of
`Encoder` in `backbones/`, a reader in `checkpoints.fetch`, and a decoder that declares it as its `encoder`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from graftseg.config.plan import Plan
from graftseg.config.recipe import Recipe
from graftseg.networks.pretrained import Pretrained

STRIDE = 16
"""The input pixels to a patch, along each axis."""

Gating = Callable[[Tensor], Tensor]
"""A gate: tokens (count, width) to each expert's weight for them (count, experts)."""


@dataclass(frozen=True)
class InputShape:
    """With `slab_slices`, the network is 3D: it takes up to that many slices, and predicts them all."""

    slab_slices: int = 0

    @property
    def is_slab(self) -> bool:
        return self.slab_slices > 0


@dataclass(frozen=True)
class NetworkSpec:
    """Everything that determines a network, except its own weights.

    `stack` holds earlier experts' weights. Their LoRA updates are merged into the frozen backbone (Eq. 5-6) or, if
    this expert has a gate and so a `text` vector, the gate chooses among them.
    """

    recipe: Recipe
    plan: Plan
    pretrained: Pretrained
    stack: Sequence[Mapping[str, Tensor]]
    heads: int
    text: Tensor | None = None


class Encoder(nn.Module, ABC):
    """A frozen backbone, built from a `Pretrained`. `widths` are the channels of its feature maps."""

    widths: list[int]

    @abstractmethod
    def feature_maps(
        self, images: Tensor, coordinates: Tensor, projection: Tensor, gate: Gating | None
    ) -> list[Tensor]:
        """Return normalised maps, channels first. `projection` (3, inputs) makes RGB of the input's channels."""


class Decoder(nn.Module, ABC):
    """A recipe chooses its network by the decoder, which declares its kind of `encoder` and its `input_shape`.

    It is built from a `NetworkSpec` and the encoder's widths.
    """

    encoder: ClassVar[type[Encoder]]
    input_shape: ClassVar[InputShape] = InputShape()

    @abstractmethod
    def forward(self, images: Tensor, maps: Sequence[Tensor]) -> Tensor:
        """Return features with the recipe's first width, and half of the input's rows and columns."""

    @abstractmethod
    def classify(self, features: Tensor) -> Tensor:
        """Turn those features into logits, with the layer `head`, whose output channels are grouped by structure."""


def round_to_stride(side_px: float) -> int:
    """Return the nearest side that a network can take."""
    return max(1, round(side_px / STRIDE)) * STRIDE


def project_channels(images: Tensor, projection: Tensor) -> Tensor:
    projected: Tensor = (projection @ images.flatten(2)).unflatten(2, images.shape[2:])
    return projected


def patch_coordinates(rows: int, columns: int) -> Tensor:
    """Return the x and y, from -1 to 1, of patches that cover a whole slice: (rows, columns, 2)."""
    y, x = ((torch.arange(count) + 0.5) * 2 / count - 1 for count in (rows, columns))
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)
