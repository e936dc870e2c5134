"""One expert's whole network: the frozen backbone with its LoRA updates, and its decoder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from graftseg.networks import lora
from graftseg.networks.contract import NetworkSpec
from graftseg.networks.decoders import decoder_of
from graftseg.networks.decoders.layers import ConvLayer
from graftseg.networks.gate import Gate
from graftseg.runtime.devices import Compute

SHARED_SLICES = 5
"""The number of neighbouring slices in a batch for `forward_shared`. The backbone runs on two of them."""


class Segmenter(nn.Module):
    """Maps images and patch coordinates to logits, as `contract` describes. `build_network` makes one."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        decoder, preprocessing = decoder_of(spec.recipe), spec.plan.preprocessing
        self.spec, self.backbone = spec, decoder.encoder(spec.pretrained)
        self.decoder = decoder(spec, self.backbone.widths)
        # Experts that share a pass share its input too, so only the first of them learns the channel projection.
        is_follower = spec.text is not None and bool(spec.stack)
        inputs = preprocessing.channels if decoder.input_shape.is_slab else preprocessing.planes
        self.channel_projection = nn.Parameter(_initial_projection(inputs), not is_follower)
        self.gate = None if spec.text is None else Gate(self.backbone.widths, spec.text, spec.stack)
        if self.gate:
            lora.set_earlier_updates(self, spec.stack)
        else:
            for weights in spec.stack:
                lora.merge(self, weights)

    def forward(self, images: Tensor, coordinates: Tensor) -> Tensor:
        return self.logits_and_features(images, coordinates)[0]

    def forward_shared(self, images: Tensor, coordinates: Tensor) -> Tensor:
        """Predict neighbouring slices. The backbone runs on every second one, since their features differ little."""
        order = torch.arange(images.shape[0], device=images.device)
        seen = (2 * order[: torch.sym_max(images.shape[0] // 2, 1)] + 1).clamp(max=images.shape[0] - 1)
        before, after = ((each // 2).clamp(max=seen.shape[0] - 1) for each in ((order - 1).clamp(min=0), order))
        maps = [(each[before] + each[after]) / 2 for each in self.encode(images[seen], coordinates[seen])]
        return self.decode(images, maps)[0]

    def logits_and_features(self, images: Tensor, coordinates: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits, and the decoder's features, which have half of their rows and columns."""
        return self.decode(images, self.encode(images, coordinates))

    def encode(self, images: Tensor, coordinates: Tensor) -> list[Tensor]:
        """Return the backbone's feature maps, channels first."""
        return self.backbone.feature_maps(images, coordinates, self.channel_projection, self.gate)

    def decode(self, images: Tensor, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        features = self.decoder(images, maps)
        return self.decoder.classify(features).float().contiguous(), features

    def own_weights(self) -> dict[str, Tensor]:
        """Return the tensors that an expert stores: everything but the frozen backbone."""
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
        """Load an expert's weights for prediction. Batch norms are folded, and LoRA is merged unless it is gated."""
        self.load(weights)
        if not self.gate:
            lora.merge_attached(self)
        self.eval().requires_grad_(False)
        for layer in [module for module in self.modules() if isinstance(module, ConvLayer)]:
            layer.fold()
        self.place(compute)
        return self

    def place(self, compute: Compute) -> None:
        """Move the network to the device, in the precision and memory layout that are fastest there."""
        lora.cast(self, compute.dtype)
        layout = torch.channels_last_3d if self.decoder.input_shape.is_slab else torch.channels_last
        self.to(compute.device, memory_format=layout)  # type: ignore[call-overload]


@dataclass(frozen=True)
class SharedPass:
    """Runs gated experts as one network. The `newest` one's backbone runs, and each member adds the listed heads."""

    newest: Segmenter
    members: Sequence[tuple[Segmenter, Sequence[int]]]

    def __call__(self, images: Tensor, coordinates: Tensor) -> Tensor:
        maps = self.newest.encode(images, coordinates)
        return torch.cat([member.decode(images, maps)[0][:, list(heads)] for member, heads in self.members], 1)


def with_channel_mapping(weights: Mapping[str, Tensor], mixing: Tensor) -> dict[str, Tensor]:
    """Adapt a ViT expert's weights to other input channels. `mixing` (known, given) combines those into its own."""
    changed = dict(weights)
    for name in changed.keys() & {"channel_projection", "decoder.downs.0.conv.weight"}:
        by_channel = changed[name].unflatten(1, (len(mixing), -1))
        changed[name] = torch.einsum("ic...,cd->id...", by_channel, mixing).flatten(1, 2)
    return changed


def _initial_projection(channels: int) -> Tensor:
    """Return a projection (3, channels) that repeats grey, keeps RGB, and averages more channels in thirds."""
    return F.adaptive_avg_pool1d(torch.eye(channels)[None], 3)[0].T.contiguous()
