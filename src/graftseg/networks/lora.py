"""LoRA: a frozen linear layer with a low-rank update, and the functions that attach and merge such updates.

The experts paper is Low-Rank Mixture-of-Experts for Continual Medical Image Segmentation; see CITATION.cff.
"""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class LoraLinear(nn.Module):
    """Computes ``h = W x + b + B A x``, with ``W`` and ``b`` frozen (Eq. 2-5 of the experts paper).

    `down` is A (rank, inputs) and `up` is B (outputs, rank). Both are None until `attach`. Under a gate, the earlier
    experts' A and B are concatenated in `earlier_down` and `earlier_up`.
    """

    weight: Tensor
    bias: Tensor
    earlier_down: Tensor
    earlier_up: Tensor

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.empty(outputs, inputs))
        self.register_buffer("bias", torch.empty(outputs))
        self.down: nn.Parameter | None = None
        self.up: nn.Parameter | None = None

    def forward(self, tokens: Tensor, gates: Tensor | None = None) -> Tensor:
        """Map (tokens, inputs) to (tokens, outputs). `gates` (tokens, experts) scale each expert's update."""
        out = F.linear(tokens, self.weight, self.bias)
        if self.down is None or self.up is None:
            return out
        if gates is None:
            return out.addmm_(F.linear(tokens, self.down), self.up.T.to(out.dtype))
        low = F.linear(tokens, torch.cat([self.earlier_down, self.down])).unflatten(1, (-1, len(self.down)))
        up = torch.cat([self.earlier_up, self.up], 1)
        return out.addmm_((low * gates[..., None]).flatten(1).to(out.dtype), up.T.to(out.dtype))


def layers(network: nn.Module) -> Iterator[tuple[str, LoraLinear]]:
    return ((name, layer) for name, layer in network.named_modules() if isinstance(layer, LoraLinear))


def attach(network: nn.Module, rank: int) -> None:
    """Give every layer a trainable update. A is Gaussian and B is zero, so outputs start unchanged."""
    for _, layer in layers(network):
        outputs, inputs = layer.weight.shape
        layer.down = nn.Parameter(torch.randn(rank, inputs) / inputs**0.5)
        layer.up = nn.Parameter(torch.zeros(outputs, rank))


def set_earlier_updates(network: nn.Module, experts: Sequence[Mapping[str, Tensor]]) -> None:
    """Give every layer the frozen updates that a gate can choose instead of its own. All have the same rank."""
    for name, layer in layers(network):
        outputs, inputs = layer.weight.shape
        downs, ups = ([updates[f"{name}.{factor}"] for updates in experts] for factor in ("down", "up"))
        layer.register_buffer("earlier_down", torch.cat([torch.empty(0, inputs), *downs]), persistent=False)
        layer.register_buffer("earlier_up", torch.cat([torch.empty(outputs, 0), *ups], 1), persistent=False)


def merge(network: nn.Module, updates: Mapping[str, Tensor]) -> None:
    """Add one expert's ``B A`` to the frozen weights: a term of the sum in Eq. 5-6.

    Weights are replaced, never written in place, since experts share the backbone's tensors.
    """
    for name, layer in layers(network):
        if f"{name}.up" in updates:
            layer.weight = torch.addmm(layer.weight, updates[f"{name}.up"], updates[f"{name}.down"])


def cast(network: nn.Module, dtype: torch.dtype) -> None:
    """Convert the frozen weights once. Autocast would convert them again on every call."""
    for _, layer in layers(network):
        layer.weight, layer.bias = layer.weight.to(dtype), layer.bias.to(dtype)


def merge_attached(network: nn.Module) -> None:
    """Merge the attached updates into the frozen weights and remove them, so that prediction costs nothing extra."""
    merge(network, network.state_dict())
    for _, layer in layers(network):
        layer.down = layer.up = None
