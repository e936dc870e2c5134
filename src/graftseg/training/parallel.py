"""Distributed training: DDP averages the gradients, and batch norms and Dice see the crops of every process."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from graftseg.training.losses.distributed import mean_over_processes
from graftseg.training.objective import Objective

BatchNorm = nn.BatchNorm2d | nn.BatchNorm3d


@contextmanager
def distributed_loss(objective: Objective) -> Iterator[Callable[[float], Tensor]]:
    """Yield the objective's `loss`. With several processes, its backward pass averages their gradients."""
    if objective.compute.processes.size == 1:
        yield objective.loss
        return
    for module in objective.network.modules():
        if isinstance(module, BatchNorm):  # PyTorch's SyncBatchNorm needs a GPU, and a process may have a single crop
            module.forward = functools.partial(_synchronised_norm, module)  # type: ignore[method-assign]
    # `broadcast_buffers` is deprecated, but PyTorch 2.11 lacks its new name.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        loss = DistributedDataParallel(_Loss(objective), broadcast_buffers=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Grad strides do not match")  # they differ only along axes of length 1
        yield loss


class _Loss(nn.Module):
    """An objective as a module, which is what DDP wraps."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.network, self._loss = objective.network, objective.loss

    def forward(self, done: float) -> Tensor:
        return self._loss(done)


def _synchronised_norm(norm: BatchNorm, x: Tensor) -> Tensor:
    """Apply a batch norm with the statistics of all processes' crops."""
    if not norm.training:
        return type(norm).forward(norm, x)
    assert norm.running_mean is not None and norm.running_var is not None and norm.momentum
    channels_last = x.movedim(1, -1)
    rows = channels_last.reshape(-1, x.shape[1]).float()
    mean, square = mean_over_processes(torch.stack([rows.mean(0), rows.square().mean(0)]))
    variance = (square - mean.square()).clamp(min=0)
    norm.running_mean.lerp_(mean.detach(), norm.momentum)
    norm.running_var.lerp_(variance.detach(), norm.momentum)
    scale = norm.weight * (variance + norm.eps).rsqrt()
    return torch.addcmul(norm.bias - mean * scale, channels_last, scale).movedim(-1, 1).to(x.dtype)
