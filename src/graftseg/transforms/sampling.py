"""Drawing crops. What is sampled matters more than the network: small structures get an equal share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graftseg.config.plan import Plan
from graftseg.labels.hierarchy import within
from graftseg.transforms import lesion_synthesis
from graftseg.transforms.augmentation import WARP_REACH, IntensityChange, random_affine, random_warp
from graftseg.transforms.resampling import Cut, resampled
from graftseg.transforms.slice_cache import Entry, SliceCache

_LESION_WEIGHT = 2.3  # against 1 for an organ, which is in view around the lesion anyway
_LEVELLED = 0.85  # the other crops are as the scan is before its organ has been found
_ENOUGH_SYNTHETIC = 50
_JITTER = 0.25  # of the crop's side
_KEPT_INSIDE = 0.4  # of the crop's side, between its centre and the slice's edge


@dataclass(frozen=True)
class Batch:
    """`images` (batch, planes, H, W) and `coordinates` are the network's input.

    `targets`, shaped as its output, run from 0 to 1, and `known`, of the same shape, weighs them.
    """

    images: Tensor
    coordinates: Tensor
    targets: Tensor
    known: Tensor

    def to(self, device: torch.device) -> Batch:
        return Batch(*(getattr(self, field.name).to(device) for field in fields(self)))

    def __add__(self, other: Batch) -> Batch:
        return self.joined([self, other])

    @classmethod
    def joined(cls, batches: Sequence[Batch]) -> Batch:
        return cls(*(torch.cat([getattr(each, field.name) for each in batches]) for field in fields(cls)))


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
        lesions: Sequence[lesion_synthesis.Lesion],
        device: torch.device,
    ) -> None:
        self.cache, self.covers, self.plan, self.rng = cache, covers, plan, rng
        self.entries = [entry for entry in entries if not entry.is_synthetic]
        self._synthetic = [entry for entry in entries if entry.is_synthetic]
        # A few synthetic examples, seen again and again, would only be learned by heart.
        self._synthetic_share = plan.synthetic * min(
            len(self._synthetic) / min(len(self.entries) or 1, _ENOUGH_SYNTHETIC), 1
        )
        self.lesions, self.device = lesions, device
        holders = ([entry for entry in entries if s in entry.foreground] for s in range(len(covers)))
        self._holders = [(structure, found) for structure, found in enumerate(holders) if found]
        synthetic_lesions = {lesion.structure for lesion in lesions}
        weights = np.array([_LESION_WEIGHT if structure in synthetic_lesions else 1 for structure, _ in self._holders])
        self._shares = weights / weights.sum() if synthetic_lesions else None

    def batch(self, count: int | None = None) -> Batch:
        """A GPU resamples all its crops at once. A processor is quicker with one at a time, which needs no padding."""
        count = count or self.plan.batch
        return Batch.joined([self._crops(1) for _ in range(count)]) if self.device.type == "cpu" else self._crops(count)

    def _pick(self) -> tuple[Entry, int, NDArray[np.float64]]:
        """A case, a slice and a point (x, y): on a structure, whatever its size, or anywhere."""
        rng = self.rng
        if self._synthetic and rng.random() < self._synthetic_share:
            entry = self._synthetic[rng.integers(len(self._synthetic))]
            return entry, 0, rng.random(2) * entry.size_px[::-1]
        if self._holders and rng.random() < self.plan.focus:
            structure, holders = self._holders[rng.choice(len(self._holders), p=self._shares)]
            entry = holders[rng.integers(len(holders))]
            places = entry.foreground[structure]
            index, y, x = places[rng.integers(len(places))]
            if self.plan.preprocessing.slab:
                depth = np.ptp(self.plan.preprocessing.context_mm) / entry.slicing.gap_mm
                margin = min(_KEPT_INSIDE * depth, (entry.slicing.count - 1) / 2)
                moved = index + rng.uniform(-_JITTER, _JITTER) * depth
                index = round(np.clip(moved, margin, entry.slicing.count - 1 - margin))
            return entry, int(index), np.array([x, y], float)
        entry = self.entries[int(rng.integers(len(self.entries)))]
        return entry, int(rng.integers(entry.slicing.count)), rng.random(2) * entry.size_px[::-1]

    def _cut(self, entry: Entry, index: int, point: NDArray[np.float64]) -> Cut:
        plan, rng, size = self.plan, self.rng, np.array(entry.size_px[::-1])
        affine = (size / entry.slicing.extent_px[::-1])[:, None] * random_affine(plan.augmentation, rng)
        span = np.linalg.norm(affine, axis=1) * plan.crop_px
        margin = np.minimum(_KEPT_INSIDE * span, size / 2)
        centre = np.clip(point + rng.uniform(-_JITTER, _JITTER, 2) * span, margin, size - margin)
        reach = np.abs(affine).sum(1) * (plan.crop_px / 2 + WARP_REACH * plan.augmentation.warp_px) + 1
        start, stop = np.maximum(centre - reach, 0).astype(int), np.minimum(centre + reach + 1, size).astype(int)
        knots, intensity = (
            random_warp(plan.augmentation, rng),
            IntensityChange.draw(plan.augmentation, plan.preprocessing.channels, rng),
        )
        planes, codes = self.cache.read(entry, index, slice(start[1], stop[1]), slice(start[0], stop[0]))
        organ = (
            entry.brightness.get(self.lesions[0].organ) if self.lesions and plan.inference.normalising_organ else None
        )
        level = (
            organ.median if organ and rng.random() < _LEVELLED else np.zeros(plan.preprocessing.channels, np.float32)
        )
        table = entry.table @ self.covers
        is_unknown = table[:, list(entry.doubted)].any(1) | (np.arange(len(table)) == len(table) - 1)
        table = np.column_stack([table & ~is_unknown[:, None], is_unknown])
        return Cut(planes, codes, table, start, size, centre, affine, knots, intensity, level)

    def _crops(self, count: int) -> Batch:
        plan, rng = self.plan, self.rng
        entries, cuts = [], []
        for _ in range(count):
            entry, index, point = self._pick()
            entries.append(entry)
            cuts.append(self._cut(entry, index, point))
        images, coordinates, labels = resampled(cuts, plan, self._OUTSIDE, self.device)
        for planes, own in zip(images, labels, strict=True):
            if plan.augmentation.synthetic_lesions and rng.random() < lesion_synthesis.SHARE:
                self.lesions[int(rng.integers(len(self.lesions)))].plant(planes, own, plan.preprocessing, rng)
        is_drawn = torch.tensor([entry.annotated for entry in entries], device=self.device)[..., None, None, None]
        targets, known, drawn = (
            labels[:, :-1],
            (1 - labels[:, -1:]) * is_drawn,
            slice(None) if plan.preprocessing.slab else 0,
        )
        return self._finished(entries, Batch(images, coordinates, targets[:, :, drawn], known[:, :, drawn]))

    def _finished(self, entries: Sequence[Entry], batch: Batch) -> Batch:
        return batch
