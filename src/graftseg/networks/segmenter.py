"""One expert's whole network: the frozen backbone with its low-rank updates, and its decoder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from graftseg.config.recipe import Decoder
from graftseg.networks import lora
from graftseg.networks.backbones.swin import SwinTransformer
from graftseg.networks.backbones.vit import Pretrained, VisionTransformer
from graftseg.networks.decoders.layers import Layer, SetrDecoder, UNetDecoder, UnetrDecoder
from graftseg.networks.gate import Gate
from graftseg.runtime.devices import Compute

STRIDE = 16
"""Input pixels to a token along each axis. A ViT sees the input scaled to its own patch size."""

IN_A_ROW = 5
"""How many neighbouring slices share the backbone's work, of which it then does two fifths."""


def whole_tokens(side_px: float) -> int:
    """A slice's side, stretched a little to a whole number of tokens."""
    return max(1, round(side_px / STRIDE)) * STRIDE


@dataclass(frozen=True)
class Design:
    """All that decides a network but its own weights. It is shown `slices` slices of `channels` channels.

    `stack` holds earlier experts' weights. Their updates become part of the frozen base (Eq. 5-6) or, given
    this expert's `text`, its rivals at the gate.
    """

    pretrained: Pretrained
    stack: Sequence[Mapping[str, Tensor]]
    decoder: Decoder
    channels: int
    slices: int
    heads: int
    decoder_layers: int = 1
    text: Tensor | None = None


class Segmenter(nn.Module):
    """Images (batch, channels * slices, H, W) and places (batch, H / 16, W / 16, 2) to logits.

    A ViT gives the middle slice's, (batch, heads, H, W), and a Swin every slice's, (batch, heads, slices, H, W).
    """

    def __init__(self, design: Design) -> None:
        super().__init__()
        self.design = design
        shape, widths, planes = design.pretrained.architecture, design.decoder.widths, design.channels * design.slices
        self.backbone: VisionTransformer | SwinTransformer
        self.decoder: UNetDecoder | SetrDecoder | UnetrDecoder
        self.taps = sorted({(shape.blocks + 1) // 2, shape.blocks}) if design.decoder.kind == "unet" else [shape.blocks]
        if design.decoder.kind == "unetr":
            self.backbone = SwinTransformer(design.pretrained)
            self.decoder = UnetrDecoder(design.channels, self.backbone.widths, widths, design.heads)
        else:
            self.backbone, width = VisionTransformer(design.pretrained), shape.width * len(self.taps)
            self.decoder = (
                UNetDecoder(planes, width, widths, design.heads, design.decoder_layers)
                if design.decoder.kind == "unet"
                else SetrDecoder(width, widths, design.heads)
            )
        # Experts that share a pass share its input too, so only the first of them learns the colours.
        is_follower = design.text is not None and bool(design.stack)
        self.colours = nn.Parameter(_first_colours(design.channels if shape.stages else planes), not is_follower)
        self.gate = None if design.text is None else Gate(self.backbone.widths, design.text, design.stack)
        if self.gate:
            lora.set_rivals(self, design.stack)
        else:
            for weights in design.stack:
                lora.merge(self, weights)

    def forward(self, images: Tensor, places: Tensor) -> Tensor:
        return self.see(images, places)[0]

    def in_a_row(self, images: Tensor, places: Tensor) -> Tensor:
        """The same for neighbouring slices, whose coarse maps differ little: the backbone sees every second one."""
        order = torch.arange(images.shape[0], device=images.device)
        seen = (2 * order[: torch.sym_max(images.shape[0] // 2, 1)] + 1).clamp(max=images.shape[0] - 1)
        before, after = ((each // 2).clamp(max=seen.shape[0] - 1) for each in ((order - 1).clamp(min=0), order))
        maps = [(each[before] + each[after]) / 2 for each in self.encode(images[seen], places[seen])]
        return self.decode(images, maps)[0]

    def see(self, images: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and the features that they are made from, which have half of their rows and columns."""
        return self.decode(images, self.encode(images, places))

    def encode(self, images: Tensor, places: Tensor) -> list[Tensor]:
        """The backbone's maps, channels first."""
        if isinstance(self.backbone, SwinTransformer):
            stages = self.backbone(self._coloured(images.unflatten(1, (self.colours.shape[1], -1))), self.gate)
            return [_normed(tokens).movedim(-1, 1) for tokens in stages]
        batch, rows, columns, _ = places.shape
        patch = self.backbone.architecture.patch_px
        images = images.contiguous(memory_format=torch.channels_last)
        scaled = F.interpolate(images, (rows * patch, columns * patch), mode="bilinear")
        tapped = self.backbone(self._coloured(scaled), places, self.taps, self.gate)
        return [torch.cat([_normed(tap[:, 1:]) for tap in tapped], -1).view(batch, rows, columns, -1).movedim(-1, 1)]

    def decode(self, images: Tensor, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        features = self.decoder(images, maps)
        return self.decoder.classify(features).float().contiguous(), features

    def _coloured(self, images: Tensor) -> Tensor:
        coloured: Tensor = (self.colours @ images.flatten(2)).unflatten(2, images.shape[2:])
        return coloured

    def own_weights(self) -> dict[str, Tensor]:
        """What an expert stores: everything but the frozen backbone."""
        return {
            name: tensor.detach().cpu().contiguous()
            for name, tensor in self.state_dict().items()
            if "backbone." not in name or name.endswith((".up", ".down"))
        }

    def continue_from(self, weights: Mapping[str, Tensor], earlier: Sequence[str], names: Sequence[str]) -> None:
        """Start from the weights of an expert for the structures `earlier`. A new structure keeps its fresh head."""
        shared = (self.own_weights().keys() & weights.keys()) - {"gate.text"}
        heads = {key: tensor.clone() for key, tensor in self.own_weights().items() if ".head." in key and key in shared}
        for key, head in heads.items():
            stored = dict(zip(earlier, weights[key].chunk(len(earlier)), strict=True))
            for name, rows in zip(names, head.chunk(len(names)), strict=True):
                rows.copy_(stored.get(name, rows))
        self.load({name: weights[name] for name in shared} | heads)

    def load(self, weights: Mapping[str, Tensor]) -> None:
        state = self.state_dict()
        if unknown := weights.keys() - state.keys():
            raise KeyError(f"this network has no {min(unknown)}")
        for name, tensor in weights.items():
            state[name].copy_(tensor)

    def frozen(self, weights: Mapping[str, Tensor], compute: Compute) -> Self:
        """With an expert's weights, for prediction: norms folded, and updates merged unless a gate weighs them."""
        (lora.assign if self.gate else lora.merge)(self, weights)
        self.load({name: tensor for name, tensor in weights.items() if "backbone." not in name})
        self.eval().requires_grad_(False)
        for layer in [module for module in self.modules() if isinstance(module, Layer)]:
            layer.fold()
        self.place(compute)
        return self

    def place(self, compute: Compute) -> None:
        lora.cast(self, compute.dtype)
        layout = torch.channels_last_3d if isinstance(self.decoder, UnetrDecoder) else torch.channels_last
        self.to(compute.device, memory_format=layout)  # type: ignore[call-overload]


@dataclass(frozen=True)
class OnePass:
    """Gated experts as one network: the `newest` routes among them all, and each member adds the heads listed."""

    newest: Segmenter
    members: Sequence[tuple[Segmenter, Sequence[int]]]

    def __call__(self, images: Tensor, places: Tensor) -> Tensor:
        maps = self.newest.encode(images, places)
        return torch.cat([member.decode(images, maps)[0][:, list(heads)] for member, heads in self.members], 1)


def rewired(weights: Mapping[str, Tensor], mixing: Tensor) -> dict[str, Tensor]:
    """A ViT expert's weights for other channels, which `mixing` (its own, theirs) combines into those that it knows."""
    changed = dict(weights)
    for name in changed.keys() & {"colours", "decoder.downs.0.conv.weight"}:
        by_channel = changed[name].unflatten(1, (len(mixing), -1))
        changed[name] = torch.einsum("ic...,cd->id...", by_channel, mixing).flatten(1, 2)
    return changed


def _normed(tokens: Tensor) -> Tensor:
    return F.layer_norm(tokens, tokens.shape[-1:])


def _first_colours(channels: int) -> Tensor:
    """(3, channels): grey is repeated, three channels pass as they are, and more are averaged in thirds."""
    return F.adaptive_avg_pool1d(torch.eye(channels)[None], 3)[0].T.contiguous()
