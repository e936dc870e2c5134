"""A frozen linear layer that takes low-rank updates, and the functions that attach and merge them."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class LowRankLinear(nn.Module):
    """``h = W x + b + B A x`` with ``W`` and ``b`` frozen (Eq. 2-5 of the experts paper).

    ``down`` is A (rank, inputs) and ``up`` is B (outputs, rank). Both are None until `attach`.
    """

    weight: Tensor
    bias: Tensor

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.empty(outputs, inputs))
        self.register_buffer("bias", torch.empty(outputs))
        self.down: nn.Parameter | None = None
        self.up: nn.Parameter | None = None

    def forward(self, tokens: Tensor) -> Tensor:
        """(tokens, inputs) to (tokens, outputs)."""
        out = F.linear(tokens, self.weight, self.bias)
        if self.down is None or self.up is None:
            return out
        return out.addmm_(F.linear(tokens, self.down), self.up.T.to(out.dtype))


def layers(network: nn.Module) -> Iterator[tuple[str, LowRankLinear]]:
    return ((name, layer) for name, layer in network.named_modules() if isinstance(layer, LowRankLinear))


def attach(network: nn.Module, rank: int) -> None:
    """Give every layer a trainable update. A is Gaussian and B is zero, so outputs start unchanged."""
    for _, layer in layers(network):
        outputs, inputs = layer.weight.shape
        layer.down = nn.Parameter(torch.randn(rank, inputs) / inputs**0.5)
        layer.up = nn.Parameter(torch.zeros(outputs, rank))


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
