"""Random first weights from a seed, without PyTorch's global generator, which other threads may be using."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode


class Seeded(TorchFunctionMode):
    """Layers that this thread builds inside the `with` block are initialised from `generator`."""

    def __init__(self, generator: torch.Generator | None = None) -> None:
        self._generator = generator or torch.Generator().manual_seed(0)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        is_random = func in (torch.randn, nn.init.uniform_, nn.init.kaiming_uniform_)
        return func(*args, **(kwargs or {}) | ({"generator": self._generator} if is_random else {}))
