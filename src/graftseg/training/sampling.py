"""Drawing crops. What is sampled matters more than the network: small structures get an equal share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from graftseg.inference.nesting import within
from graftseg.networks.segmenter import STRIDE
from graftseg.networks.vit import even_places
from graftseg.store.plan import Plan
from graftseg.training import planting
from graftseg.training.augmentation import WARP_REACH, Tone, draw_pose, draw_warp
from graftseg.training.cache import Entry, SliceCache

_LESION_WEIGHT = 2.3  # against 1 for an organ, which is in view around the lesion anyway
_LEVELLED = 0.85  # the other crops are as the scan is before its organ has been found
_JITTER = 0.25  # of the crop's side
_KEPT_INSIDE = 0.4  # of the crop's side, between its centre and the slice's edge


@dataclass(frozen=True)
class Batch:
    """`images` (batch, planes, H, W) and `places` are the network's input.

    `targets`, shaped as its output, run from 0 to 1, and `known`, of the same shape, weighs them.
    """

    images: Tensor
    places: Tensor
    targets: Tensor
    known: Tensor

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(getattr(self, field.name).to(device) for field in fields(self)))

    def __add__(self, other: "Batch") -> "Batch":
        return Batch(*(torch.cat([getattr(each, field.name) for each in (self, other)]) for field in fields(self)))


def covering(names: Sequence[str], parents: Mapping[str, str]) -> NDArray[np.bool_]:
    """Entry (a, b) says that structure a counts as part of structure b: itself, and those around it."""
    return np.array([within(name, names, parents) for name in names]).T


class Sampler:
    """`covers` is as `covering` gives it."""

    _OUTSIDE = "zeros"

    def __init__(
        self,
        cache: SliceCache,
        entries: Sequence[Entry],
        covers: NDArray[np.bool_],
        plan: Plan,
        rng: np.random.Generator,
        lesions: Sequence[planting.Lesion],
        device: torch.device,
    ) -> None:
        self.cache, self.entries, self.covers, self.plan, self.rng = cache, entries, covers, plan, rng
        self.lesions, self.device = lesions, device
        holders = ([entry for entry in entries if s in entry.places] for s in range(len(covers)))
        self._holders = [(structure, found) for structure, found in enumerate(holders) if found]
        planted = {lesion.structure for lesion in lesions}
        weights = np.array([_LESION_WEIGHT if structure in planted else 1 for structure, _ in self._holders])
        self._shares = weights / weights.sum() if planted else None
        self._offsets = even_places(plan.crop_px, plan.crop_px) * plan.crop_px / 2

    def batch(self, count: int | None = None) -> Batch:
        crops = [self._crop(*self._pick()) for _ in range(count or self.plan.batch)]
        return Batch(*(torch.stack(parts) for parts in zip(*crops, strict=True)))

    def _pick(self) -> tuple[Entry, int, NDArray[np.float64]]:
        """A case, a slice and a point (x, y): on a structure, whatever its size, or anywhere."""
        rng = self.rng
        if self._holders and rng.random() < self.plan.focus:
            structure, holders = self._holders[rng.choice(len(self._holders), p=self._shares)]
            entry = holders[rng.integers(len(holders))]
            index, y, x = rng.choice(entry.places[structure])
            if self.plan.view.slab:
                depth = np.ptp(self.plan.view.context_mm) / entry.slicing.gap_mm
                margin = min(_KEPT_INSIDE * depth, (entry.slicing.count - 1) / 2)
                moved = index + rng.uniform(-_JITTER, _JITTER) * depth
                index = round(np.clip(moved, margin, entry.slicing.count - 1 - margin))
            return entry, int(index), np.array([x, y], float)
        entry = self.entries[int(rng.integers(len(self.entries)))]
        return entry, int(rng.integers(entry.slicing.count)), rng.random(2) * entry.size_px[::-1]

    def _crop(self, entry: Entry, index: int, point: NDArray[np.float64]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        plan, size = self.plan, np.array(entry.size_px[::-1])
        scale = size / entry.slicing.extent_px[::-1]
        pose = scale[:, None] * draw_pose(plan.augmentation, self.rng)
        span = np.linalg.norm(pose, axis=1) * plan.crop_px
        margin = np.minimum(_KEPT_INSIDE * span, size / 2)
        centre = np.clip(point + self.rng.uniform(-_JITTER, _JITTER, 2) * span, margin, size - margin)
        reach = np.abs(pose).sum(1) * (plan.crop_px / 2 + WARP_REACH * plan.augmentation.warp_px) + 1
        start, stop = (
            np.maximum(centre - reach, 0).astype(int),
            np.minimum(centre + reach + 1, size).astype(int),
        )
        warp = draw_warp(plan.augmentation, plan.crop_px, self.rng)
        offsets = self._offsets if warp is None else self._offsets + warp
        points = offsets @ torch.tensor(pose.T).float() + torch.tensor(centre).float()
        grid = (points - torch.tensor(start)) * torch.tensor(2 / (stop - start)).float() - 1
        window = self.cache.read(entry, index, slice(start[1], stop[1]), slice(start[0], stop[0]))
        planes, labels = self._resampled(entry, *window, grid.to(self.device))
        if plan.augmentation.planted and self.rng.random() < planting.SHARE:
            self.lesions[int(self.rng.integers(len(self.lesions)))].plant(planes, labels, plan.view, self.rng)
        known = (1 - labels[-1:]) * torch.tensor(entry.drawn, device=self.device)[:, None, None, None]
        tokens = plan.crop_px // STRIDE
        places = points.view(tokens, STRIDE, tokens, STRIDE, 2).mean((1, 3)) * torch.tensor(2 / size).float() - 1
        drawn = slice(None) if plan.view.slab else 0
        return planes, places, labels[:-1, drawn], known[:, drawn]

    def _resampled(self, entry: Entry, planes: Tensor, codes: NDArray[Any], grid: Tensor) -> tuple[Tensor, Tensor]:
        """The planes, and labels (structures + 1, drawn slices, H, W), of which the last marks the unknown.

        One resampling serves both. Labels come out soft at their edges, which keeps a boundary's place to a
        fraction of a pixel.
        """
        tone = Tone.draw(self.plan.augmentation, self.plan.view.channels, self.rng)
        planes = planes.to(self.device).float()
        organ = entry.brightness.get(self.lesions[0].organ) if self.lesions and self.plan.view.levelled_by else None
        if organ and self.rng.random() < _LEVELLED:
            planes.view(len(organ.median), -1).sub_(torch.from_numpy(organ.median).to(planes)[:, None])
        planes = tone.apply(planes)
        table = entry.table @ self.covers
        is_unknown = table[:, list(entry.doubted)].any(1) | (np.arange(len(table)) == len(table) - 1)
        table = np.column_stack([table & ~is_unknown[:, None], is_unknown])
        (found,) = np.nonzero(table[np.bincount(codes.ravel(), minlength=len(table)) > 0].any(0))
        masks = torch.from_numpy(table.T[found].take(codes, 1)).to(self.device).flatten(0, 1)
        sampled = F.grid_sample(torch.cat([planes, masks])[None], grid[None], "bilinear", self._OUTSIDE, False)[0]
        labels = sampled.new_zeros(table.shape[1], len(codes), *sampled.shape[1:])
        labels[found] = sampled[len(planes) :].unflatten(0, (len(found), len(codes)))
        return sampled[: len(planes)], labels
