"""The optimisers that a recipe can name, and its learning-rate schedule.

They are not built on `torch.optim`: its first use imports the compiler, which takes seconds of a budget, and
its Muon takes no convolutions and iterates in bf16, which is very slow on most CPUs.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from graftseg.config.training import Schedule

_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
_MUON_RMS = 0.25  # about that of AdamW's steps, so that both take the same learning rates


class AdamW:
    """Turns a stack of gradients (weights, rows, columns) into the directions of AdamW's step."""

    def __init__(self, beta1: float, beta2: float) -> None:
        self.beta1, self.beta2, self.steps = beta1, beta2, 0
        self.mean = self.square = torch.zeros(())

    def direction(self, gradients: Tensor) -> Tensor:
        self.steps += 1
        self.mean = self.beta1 * self.mean + (1 - self.beta1) * gradients
        self.square = self.beta2 * self.square + (1 - self.beta2) * gradients.square()
        scale = (self.square / (1 - self.beta2**self.steps)).sqrt_().add_(1e-8)
        return self.mean / (1 - self.beta1**self.steps) / scale


class Muon:
    """Nesterov momentum, with each matrix's step made nearly orthogonal (Jordan et al., 2024)."""

    def __init__(self, momentum: float) -> None:
        self.momentum, self.mean = momentum, torch.zeros(())

    def direction(self, gradients: Tensor) -> Tensor:
        self.mean = self.momentum * self.mean + (1 - self.momentum) * gradients
        return orthogonal(gradients.lerp(self.mean, self.momentum)) * _MUON_RMS * math.sqrt(max(gradients.shape[1:]))


def orthogonal(matrices: Tensor) -> Tensor:
    """Drive every singular value of `matrices` (count, rows, columns) towards 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonal(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ
    x: Tensor = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    # Each round multiplies x by a polynomial of x x^T. Tracking only those small squares is much cheaper.
    gram, identity = x @ x.mT, torch.eye(x.shape[1], device=x.device)
    product = identity
    for _ in range(5):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c).add_(identity, alpha=a)
        gram, product = factor @ gram @ factor, factor @ product
    return product @ x


class Optimizer:
    """Steps the weights of one shape and learning rate together, since an expert has dozens of small ones."""

    def __init__(self, network: nn.Module, schedule: Schedule) -> None:
        self.schedule = schedule
        self.groups: dict[tuple[float, bool, torch.Size], list[Tensor]] = defaultdict(list)
        for name, weight in network.named_parameters():
            if weight.requires_grad:
                is_update = "backbone." in name or name.startswith("gate.")
                rate = schedule.update_rate if is_update else schedule.learning_rate
                is_matrix = weight.ndim > 1 and not name.endswith("channel_projection")
                self.groups[rate, is_matrix, weight.shape].append(weight)
        is_muon, momentum = schedule.optimizer == "muon", schedule.momentum
        self.rules: list[AdamW | Muon] = [
            Muon(momentum) if is_muon and is_matrix else AdamW(momentum, 0.99 if is_muon else 0.999)
            for _, is_matrix, _ in self.groups
        ]

    def state(self) -> list[dict[str, Any]]:
        return [vars(rule) for rule in self.rules]

    def restore(self, state: Sequence[dict[str, Any]]) -> None:
        for rule, weights, values in zip(self.rules, self.groups.values(), state, strict=True):
            vars(rule).update({key: v.to(weights[0]) if isinstance(v, Tensor) else v for key, v in values.items()})

    @torch.no_grad()
    def step(self, done: float) -> None:
        """Clip the gradients, step, and clear them. `done` is the share of training that is finished."""
        stacks = [_pop_gradients(weights) for weights in self.groups.values()]
        limit = self.schedule.gradient_clip
        clip = limit / torch.stack([stack.norm() for stack in stacks]).norm().clamp(min=limit)
        for ((peak, is_matrix, _), weights), rule, stack in zip(self.groups.items(), self.rules, stacks, strict=True):
            rate = peak * rate_factor(self.schedule, done)
            directions = rule.direction(stack * clip).reshape(len(weights), *weights[0].shape)
            torch._foreach_mul_(weights, 1 - rate * self.schedule.weight_decay * is_matrix)
            torch._foreach_sub_(weights, directions.unbind(), alpha=rate)


def _pop_gradients(weights: Sequence[Tensor]) -> Tensor:
    stack = torch.stack([weight.grad.reshape(len(weight), -1) for weight in weights if weight.grad is not None])
    for weight in weights:
        weight.grad = None
    return stack


def rate_factor(schedule: Schedule, done: float) -> float:
    """Return the share of the peak learning rate: a linear warm-up, then any decay to zero."""
    if done < schedule.warmup:
        return max(done / schedule.warmup, 0.02)
    if schedule.decay == "none":
        return 1
    late = (done - schedule.warmup) / (1 - schedule.warmup)
    return 1 - late if schedule.decay == "linear" else (1 + math.cos(math.pi * late)) / 2
