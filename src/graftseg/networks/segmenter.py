"""One expert's whole network: the frozen backbone with its low-rank updates, and its decoder."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from graftseg.networks import lowrank
from graftseg.networks.decoders import Layer, SetrDecoder, UNetDecoder
from graftseg.networks.vit import Pretrained, VisionTransformer
from graftseg.recipes import Decoder

STRIDE = 16
"""Input pixels to a token along each axis. The backbone sees the input scaled to its own patch size."""


class Segmenter(nn.Module):
    """`stack` holds earlier experts' weights, whose updates become part of the frozen base (Eq. 5-6)."""

    def __init__(
        self,
        pretrained: Pretrained,
        stack: Sequence[Mapping[str, Tensor]],
        decoder: Decoder,
        channels: int,
        structures: int,
    ) -> None:
        super().__init__()
        self.backbone = VisionTransformer(pretrained)
        for weights in stack:
            lowrank.merge(self, weights)
        self.colours = nn.Parameter(_first_colours(channels))
        blocks, width = pretrained.architecture.blocks, pretrained.architecture.width
        self.decoder: UNetDecoder | SetrDecoder
        if decoder.kind == "unet":
            self.taps = sorted({(blocks + 1) // 2, blocks})
            self.decoder = UNetDecoder(channels, width * len(self.taps), decoder.widths, structures)
        else:
            self.taps = [blocks]
            self.decoder = SetrDecoder(width, decoder.widths, structures)

    def forward(self, images: Tensor, places: Tensor) -> Tensor:
        """Images (batch, channels, H, W) and places (batch, H / 16, W / 16, 2) to logits (batch, structures, H, W)."""
        batch, rows, columns, _ = places.shape
        patch = self.backbone.architecture.patch_px
        images = images.contiguous(memory_format=torch.channels_last)
        scaled = F.interpolate(images, (rows * patch, columns * patch), mode="bilinear")
        coloured = (self.colours @ scaled.flatten(2)).unflatten(2, scaled.shape[2:])
        tapped = self.backbone(coloured, places, self.taps)
        tokens = torch.cat([F.layer_norm(tap[:, 1:], tap.shape[-1:]) for tap in tapped], -1)
        logits: Tensor = self.decoder(images, tokens.view(batch, rows, columns, -1).permute(0, 3, 1, 2))
        return logits.float().contiguous()

    def own_weights(self) -> dict[str, Tensor]:
        """What an expert stores: everything but the frozen backbone."""
        return {
            name: tensor.detach().cpu().contiguous()
            for name, tensor in self.state_dict().items()
            if not name.startswith("backbone.") or name.endswith((".up", ".down"))
        }

    def continue_from(self, weights: Mapping[str, Tensor], earlier: Sequence[str], names: Sequence[str]) -> None:
        """Start from the weights of an expert for the structures `earlier`. A new structure keeps its fresh head."""
        heads = {key: tensor.clone() for key, tensor in self.own_weights().items() if ".head." in key}
        for key, head in heads.items():
            stored = dict(zip(earlier, weights[key].chunk(len(earlier)), strict=True))
            for name, rows in zip(names, head.chunk(len(names)), strict=True):
                rows.copy_(stored.get(name, rows))
        self._load({**weights, **heads})

    def _load(self, weights: Mapping[str, Tensor]) -> None:
        state = self.state_dict()
        if unknown := weights.keys() - state.keys():
            raise KeyError(f"this network has no {min(unknown)}")
        for name, tensor in weights.items():
            state[name].copy_(tensor)

    def freeze(self, weights: Mapping[str, Tensor]) -> None:
        """Take an expert's weights for prediction: updates merged, norms folded, so neither costs time."""
        lowrank.merge(self, weights)
        self._load({name: tensor for name, tensor in weights.items() if not name.startswith("backbone.")})
        self.eval().requires_grad_(False)
        for layer in [module for module in self.modules() if isinstance(module, Layer)]:
            layer.fold()

    def place(self, device: torch.device, dtype: torch.dtype) -> None:
        lowrank.cast(self, dtype)
        self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def _first_colours(channels: int) -> Tensor:
    """(3, channels): grey is repeated, three channels pass as they are, and more are averaged in thirds."""
    return F.adaptive_avg_pool1d(torch.eye(channels)[None], 3)[0].T.contiguous()
