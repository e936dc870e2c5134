"""One objective's loss across a team: DDP averages the gradients, and norms and Dice see every member's crops."""

import functools
import warnings

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from graftseg.training.losses.distributed import mean_over_processes
from graftseg.training.objective import Objective

Norm = nn.BatchNorm2d | nn.BatchNorm3d


def shared_loss(objective: Objective) -> nn.Module:
    """From the share of training that is done to this member's loss."""
    loss = _Loss(objective)
    for module in loss.modules():
        if isinstance(module, Norm):  # PyTorch's own syncs only on cards, and a member may have a single crop
            module.forward = functools.partial(_normed_together, module)  # type: ignore[method-assign]
    warnings.filterwarnings("ignore", "Grad strides do not match")  # of the same memory layout, with sides of 1
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # the new name is not in PyTorch 2.11
        return DistributedDataParallel(loss, broadcast_buffers=False)


class _Loss(nn.Module):
    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.network, self._loss = objective.network, objective.loss

    def forward(self, done: float) -> Tensor:
        return self._loss(done)


def _normed_together(norm: Norm, x: Tensor) -> Tensor:
    if not norm.training:
        return type(norm).forward(norm, x)
    assert norm.running_mean is not None and norm.running_var is not None and norm.momentum
    last = x.movedim(1, -1)
    rows = last.reshape(-1, x.shape[1]).float()
    mean, square = mean_over_processes(torch.stack([rows.mean(0), rows.square().mean(0)]))
    variance = (square - mean.square()).clamp(min=0)
    norm.running_mean.lerp_(mean.detach(), norm.momentum)
    norm.running_var.lerp_(variance.detach(), norm.momentum)
    scale = norm.weight * (variance + norm.eps).rsqrt()
    return torch.addcmul(norm.bias - mean * scale, last, scale).movedim(-1, 1).to(x.dtype)
