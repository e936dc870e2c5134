"""Drawing crops. What is sampled matters more than the network: small structures get an equal share."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from graftseg.networks.segmenter import STRIDE
from graftseg.networks.vit import even_places
from graftseg.store.plan import Plan
from graftseg.training.augmentation import Tone, draw_pose
from graftseg.training.cache import Entry, SliceCache

_JITTER = 0.25  # of the crop's side
_KEPT_INSIDE = 0.4  # of the crop's side, between its centre and the slice's edge


@dataclass(frozen=True)
class Batch:
    """`images` (batch, planes, H, W) and `places` are the network's input.

    `targets` (batch, structures, H, W) run from 0 to 1, and `known`, of the same shape, weighs them.
    """

    images: Tensor
    places: Tensor
    targets: Tensor
    known: Tensor

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(getattr(self, field.name).to(device) for field in fields(self)))


class Sampler:
    """`covers[a, b]` says that structure a counts as part of structure b: itself, and those around it."""

    def __init__(
        self,
        cache: SliceCache,
        entries: Sequence[Entry],
        covers: NDArray[np.bool_],
        plan: Plan,
        rng: np.random.Generator,
    ) -> None:
        self.cache, self.entries, self.covers, self.plan, self.rng = cache, entries, covers, plan, rng
        holders = ([entry for entry in entries if s in entry.places] for s in range(len(covers)))
        self._holders = [(structure, found) for structure, found in enumerate(holders) if found]
        self._offsets = even_places(plan.crop_px, plan.crop_px) * plan.crop_px / 2

    def batch(self) -> Batch:
        crops = [self._crop(*self._pick()) for _ in range(self.plan.batch)]
        return Batch(*(torch.stack(parts) for parts in zip(*crops, strict=True)))

    def _pick(self) -> tuple[Entry, int, NDArray[np.float64]]:
        """A case, a slice and a point (x, y): on a structure chosen uniformly, or anywhere."""
        rng = self.rng
        if self._holders and rng.random() < self.plan.focus:
            structure, holders = self._holders[rng.integers(len(self._holders))]
            entry = holders[rng.integers(len(holders))]
            index, y, x = rng.choice(entry.places[structure])
            return entry, int(index), np.array([x, y], float)
        entry = self.entries[int(rng.integers(len(self.entries)))]
        return entry, int(rng.integers(entry.slicing.count)), rng.random(2) * entry.size_px[::-1]

    def _crop(self, entry: Entry, index: int, point: NDArray[np.float64]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        size = np.array(entry.size_px[::-1])
        scale = size / entry.slicing.extent_px[::-1]
        pose = scale[:, None] * draw_pose(self.plan.augmentation, self.rng)
        span = np.linalg.norm(pose, axis=1) * self.plan.crop_px
        margin = np.minimum(_KEPT_INSIDE * span, size / 2)
        centre = np.clip(point + self.rng.uniform(-_JITTER, _JITTER, 2) * span, margin, size - margin)
        reach = np.abs(pose).sum(1) * self.plan.crop_px / 2 + 1
        start, stop = (
            np.maximum(centre - reach, 0).astype(int),
            np.minimum(centre + reach + 1, size).astype(int),
        )
        planes, codes = self.cache.read(entry, index, slice(start[1], stop[1]), slice(start[0], stop[0]))

        # One resampling serves pixels and labels. Labels come out soft at their edges, which keeps a
        # boundary's place to a fraction of a pixel.
        planes = Tone.draw(self.plan.augmentation, self.plan.view.channels, self.rng).apply(planes)
        table = entry.table @ self.covers
        table = np.column_stack([table, np.arange(len(table)) == len(table) - 1])
        (found,) = np.nonzero(table[np.bincount(codes.ravel(), minlength=len(table)) > 0].any(0))
        masks = torch.from_numpy(table.T[found].take(codes, 1))
        points = self._offsets @ torch.tensor(pose.T).float() + torch.tensor(centre).float()
        grid = (points - torch.tensor(start)) * torch.tensor(2 / (stop - start)).float() - 1
        sampled = F.grid_sample(torch.cat([planes, masks])[None], grid[None], align_corners=False)[0]
        labels = torch.zeros(table.shape[1], *sampled.shape[1:])
        labels[found] = sampled[len(planes) :]
        known = (1 - labels[-1:]) * torch.tensor(entry.drawn)[:, None, None]
        tokens = self.plan.crop_px // STRIDE
        places = points.view(tokens, STRIDE, tokens, STRIDE, 2).mean((1, 3)) * torch.tensor(2 / size).float() - 1
        return sampled[: len(planes)], places, labels[:-1], known
