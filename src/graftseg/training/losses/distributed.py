"""A mean over the processes of a distributed run, which gradients pass through."""

from typing import Any

import torch
from torch import Tensor, distributed


def mean_over_processes(own: Tensor) -> Tensor:
    """Return the mean of every process's tensor. The backward pass averages their gradients."""
    return _MeanOverProcesses.apply(own)  # type: ignore[no-any-return]


class _MeanOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, own: Tensor) -> Tensor:
        mean = own / distributed.get_world_size()
        distributed.all_reduce(mean)
        return mean

    @staticmethod
    def backward(_: Any, *gradients: Tensor) -> Tensor:
        return _MeanOverProcesses.forward(None, gradients[0])
