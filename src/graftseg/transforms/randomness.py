"""The random numbers of one training run. Nothing draws from a global generator, which other threads may use."""

import numpy as np
import torch
from torch import Tensor


class RunGenerator(np.random.Generator):
    """NumPy's generator, for sampling and augmentation. `tensors` is PyTorch's, for first weights and for noise."""

    def __init__(self, seed: int) -> None:
        super().__init__(np.random.PCG64([seed, 1]))
        self.tensors = torch.Generator().manual_seed(seed)

    def noise(self, *shape: int, device: torch.device | None = None) -> Tensor:
        """Sample from a standard normal distribution. A GPU does so itself, from a seed."""
        if device is None or device.type == "cpu":
            return torch.randn(shape, generator=self.tensors)
        generator = torch.Generator(device).manual_seed(int(self.integers(2**63)))
        return torch.randn(shape, generator=generator, device=device)
