"""Learning from labels: Dice plus cross-entropy, with one sigmoid per structure."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from graftseg.training.losses.segmentation import overlap_counts, segmentation_loss
from graftseg.training.objective import Objective
from graftseg.transforms.sampling import Batch


@dataclass
class SupervisedObjective(Objective):
    """The segmentation loss on the batches that `next_batch` returns.

    `seconds_per_px` is the network's speed on the `held_out` crops. The time to score whole cases is estimated from it.
    """

    next_batch: Callable[[], Batch]
    held_out: Sequence[Batch]
    seconds_per_px: float = field(default=0.0, init=False)

    def loss(self, done: float) -> Tensor:
        batch = self.next_batch()
        logits, features = self.logits_and_features(batch.images, batch.coordinates)
        self.store_prototypes(features, batch.targets)
        return segmentation_loss(logits, batch.targets, batch.known, self.weights, self.compute.processes.size)

    @torch.no_grad()
    def validate(self) -> float | None:
        if not self.held_out:
            return None
        self.network.eval()
        started, counts = time.monotonic(), []
        for batch in self.held_out:
            logits, _ = self.logits_and_features(batch.images, batch.coordinates)
            counts.append(overlap_counts((logits > 0) * batch.known, (batch.targets > 0.5) * batch.known))
        shared, predicted, labelled = torch.cat(counts, 1).sum(1).cpu()
        pixels = sum(batch.targets[:, 0].numel() for batch in self.held_out)
        self.seconds_per_px = (time.monotonic() - started) / pixels
        return float((200 * shared / (predicted + labelled))[labelled > 0].mean()) if labelled.any() else None
