"""The optimisers that a recipe can name, and its learning-rate schedule."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from graftseg.recipes import Schedule

_MOMENTUM = 0.9
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
_UPDATE_RMS = 0.25  # about AdamW's, so that both take the same learning rates


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, with each matrix's step made near orthogonal (Jordan et al., 2024).

    PyTorch's own takes no convolutions and iterates in bf16, which crawls on most processors. Here
    matrices of one shape also go through the iteration together: an expert has dozens of small ones.
    """

    def __init__(self, groups: list[dict[str, object]], weight_decay: float) -> None:
        super().__init__(groups, {"weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                by_shape[weight.shape].append(weight)
            for weights in by_shape.values():
                gradients = torch.stack([weight.grad for weight in weights]).flatten(2)
                momentum = self.state[weights[0]].setdefault("momentum", torch.zeros_like(gradients))
                momentum.lerp_(gradients, 1 - _MOMENTUM)
                steps = _orthogonal(gradients.lerp_(momentum, _MOMENTUM))
                rate = group["lr"] * _UPDATE_RMS * max(steps.shape[1:]) ** 0.5
                for weight, step in zip(weights, steps, strict=True):
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.sub_(step.reshape(weight.shape), alpha=rate)


def _orthogonal(matrices: Tensor) -> Tensor:
    """(count, rows, columns), with every singular value driven towards 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonal(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ
    x: Tensor = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Optimizer:
    """Steps a network's trainable weights at the rate that the schedule gives for the share of work done."""

    def __init__(self, network: nn.Module, schedule: Schedule) -> None:
        self.schedule = schedule
        named = [(name, weight) for name, weight in network.named_parameters() if weight.requires_grad]
        self.weights = [weight for _, weight in named]
        matrices = [(name, weight) for name, weight in named if weight.ndim > 1 and name != "colours"]
        rest = [(name, weight) for name, weight in named if name not in dict(matrices)]
        decay = schedule.weight_decay
        self.parts: list[torch.optim.Optimizer] = [
            Muon(self._groups(matrices), decay)
            if schedule.optimizer == "muon"
            else torch.optim.AdamW(self._groups(matrices), weight_decay=decay, foreach=True),
            torch.optim.AdamW(self._groups(rest), betas=(0.9, 0.99), weight_decay=0, foreach=True),
        ]

    def _groups(self, named: Sequence[tuple[str, nn.Parameter]]) -> list[dict[str, object]]:
        rates = {True: self.schedule.update_rate, False: self.schedule.learning_rate}
        return [
            {"params": [w for name, w in named if name.startswith("backbone.") == is_update], "peak": rate}
            for is_update, rate in rates.items()
        ]

    def step(self, done: float) -> None:
        nn.utils.clip_grad_norm_(self.weights, 1.0, foreach=True)
        for part in self.parts:
            for group in part.param_groups:
                group["lr"] = group["peak"] * rate_factor(self.schedule, done)
            part.step()
            part.zero_grad()


def rate_factor(schedule: Schedule, done: float) -> float:
    """The share of the peak learning rate: a linear warm-up, then a decay to zero."""
    if done < schedule.warmup:
        return max(done / schedule.warmup, 0.02)
    late = (done - schedule.warmup) / (1 - schedule.warmup)
    return 1 - late if schedule.decay == "linear" else (1 + math.cos(math.pi * late)) / 2
