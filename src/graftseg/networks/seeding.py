"""Random first weights from a seed, without PyTorch's global generator, which other threads may be using."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode


class Seeded(TorchFunctionMode):
    """Layers that this thread builds inside the `with` block are initialised from `seed`."""

    def __init__(self, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        is_random = func in (torch.randn, nn.init.uniform_, nn.init.kaiming_uniform_)
        return func(*args, **(kwargs or {}) | ({"generator": self._generator} if is_random else {}))
