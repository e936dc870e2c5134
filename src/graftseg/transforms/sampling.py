"""Sampling batches of training crops. Each structure is sampled equally often, however small it is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graftseg.config.plan import Plan
from graftseg.transforms.augmentation import WARP_REACH, IntensityChange, random_affine, random_warp
from graftseg.transforms.lesion_synthesis import Lesion
from graftseg.transforms.randomness import RunGenerator
from graftseg.transforms.resampling import RawCrop, resample_and_augment
from graftseg.transforms.slice_cache import Entry, SliceCache


@dataclass(frozen=True)
class Batch:
    """Crops with their labels. `images` (batch, planes, H, W) and `coordinates` are the network's input.

    `targets` have the shape of its output, and run from 0 to 1. `known` has that shape too, and weights them.
    """

    images: Tensor
    coordinates: Tensor
    targets: Tensor
    known: Tensor

    def to(self, device: torch.device) -> Batch:
        return Batch(*(tensor.to(device) for tensor in vars(self).values()))

    def __add__(self, other: Batch) -> Batch:
        return self.joined([self, other])

    @classmethod
    def joined(cls, batches: Sequence[Batch]) -> Batch:
        return cls(*map(torch.cat, zip(*(vars(each).values() for each in batches), strict=True)))


class Sampler:
    """Makes batches from cached cases. `nesting[a, b]` is true if structure a is structure b, or lies inside it."""

    _PADDING_MODE = "zeros"

    def __init__(
        self,
        cache: SliceCache,
        entries: Sequence[Entry],
        nesting: NDArray[np.bool_],
        plan: Plan,
        rng: RunGenerator,
        lesions: Sequence[Lesion],
        device: torch.device,
    ) -> None:
        self.cache, self.nesting, self.plan, self.rng = cache, nesting, plan, rng
        self.lesions, self.device = lesions, device
        self.entries = [entry for entry in entries if not entry.is_synthetic]
        self._synthetic = [entry for entry in entries if entry.is_synthetic]
        enough = min(len(self.entries), plan.sampling.enough_synthetic)
        self._synthetic_share = plan.synthetic * min(len(self._synthetic) / enough, 1)
        self._structures = sorted({structure for entry in entries for structure in entry.foreground})
        self._cases_with = {s: [entry for entry in entries if s in entry.foreground] for s in self._structures}
        is_lesion = np.isin(self._structures, [lesion.structure for lesion in lesions])
        weights = np.where(is_lesion, plan.sampling.lesion_weight, 1)
        self._shares = weights / weights.sum() if lesions else None

    def batch(self, count: int | None = None) -> Batch:
        """Return `count` crops, or the plan's batch: pick points, cut around them, resample, and augment."""
        plan, rng, count = self.plan, self.rng, count or self.plan.batch
        if count > 1 and self.device.type == "cpu":  # a CPU is quicker with one at a time, which needs no padding
            return Batch.joined([self.batch(1) for _ in range(count)])

        entries, crops = [], []
        for _ in range(count):
            entry, index, point = self._pick()
            entries.append(entry)
            crops.append(self._cut(entry, index, point))
        images, coordinates, labels = resample_and_augment(crops, plan, self._PADDING_MODE, self.device, self.rng)
        for crop_images, crop_labels in zip(images, labels, strict=True):
            if plan.augmentation.synthetic_lesions and rng.random() < plan.augmentation.lesion_probability:
                self.lesions[int(rng.integers(len(self.lesions)))].synthesise(crop_images, crop_labels, plan, rng)

        is_annotated = torch.tensor([entry.annotated for entry in entries], device=self.device)[..., None, None, None]
        targets, known = labels[:, :-1], (1 - labels[:, -1:]) * is_annotated
        slices = slice(None) if plan.preprocessing.slab else 0
        return self._extra_augmentation(entries, Batch(images, coordinates, targets[:, :, slices], known[:, :, slices]))

    def _pick(self) -> tuple[Entry, int, NDArray[np.float64]]:
        """Pick a case, a slice and a point (x, y): in a synthetic image, on a structure, or anywhere."""
        plan, rng = self.plan, self.rng
        if self._synthetic and rng.random() < self._synthetic_share:
            entry = self._synthetic[rng.integers(len(self._synthetic))]
            return entry, 0, rng.random(2) * entry.size_px[::-1]
        if self._structures and rng.random() < plan.focus:
            structure = int(rng.choice(self._structures, p=self._shares))
            cases = self._cases_with[structure]
            entry = cases[rng.integers(len(cases))]
            index, y, x = rng.choice(entry.foreground[structure])
            if plan.preprocessing.slab:
                depth = np.ptp(plan.preprocessing.context_mm) / entry.slicing.gap_mm
                index = round(self._jittered(index, depth, entry.slicing.count - 1))
            return entry, int(index), np.array([x, y], float)
        entry = self.entries[rng.integers(len(self.entries))]
        return entry, int(rng.integers(entry.slicing.count)), rng.random(2) * entry.size_px[::-1]

    def _cut(self, entry: Entry, index: int, point: NDArray[np.float64]) -> RawCrop:
        """Sample a crop's augmentation, and read the part of the slice that it needs."""
        plan, rng, size = self.plan, self.rng, np.array(entry.size_px[::-1])
        affine = (size / entry.slicing.extent_px[::-1])[:, None] * random_affine(plan.augmentation, rng)
        centre = self._jittered(point, np.linalg.norm(affine, axis=1) * plan.crop_px, size)
        control_points = random_warp(plan.augmentation, rng)
        intensity = IntensityChange.sample(plan.augmentation, plan.preprocessing.channels, rng)

        organ_median = np.zeros(plan.preprocessing.channels, np.float32)
        organ = entry.brightness.get(self.lesions[0].organ) if self.lesions else None
        # Some crops stay as they are, since prediction has to find the organ before it can subtract its median.
        if organ and plan.inference.normalising_organ and rng.random() < plan.sampling.organ_normalised_share:
            organ_median = organ.median

        reach = np.abs(affine).sum(1) * (plan.crop_px / 2 + WARP_REACH * plan.augmentation.warp_px) + 1
        start, stop = np.maximum(centre - reach, 0).astype(int), np.minimum(centre + reach + 1, size).astype(int)
        planes, codes = self.cache.read(entry, index, slice(start[1], stop[1]), slice(start[0], stop[0]))
        table = entry.table @ self.nesting
        is_unknown = table[:, list(entry.rejected)].any(1)
        is_unknown[-1] = True
        table = np.column_stack([table & ~is_unknown[:, None], is_unknown])
        return RawCrop(planes, codes, table, start, size, centre, affine, control_points, intensity, organ_median)

    def _jittered(self, point: Any, span: Any, size: Any) -> Any:
        """Move the centre of a crop that is `span` long at random, but keep most of it between 0 and `size`.

        The arguments are all NumPy numbers, or all arrays with one entry for each axis.
        """
        sampling = self.plan.sampling
        margin = np.minimum(sampling.edge_margin * span, size / 2)
        moved = point + self.rng.uniform(-sampling.jitter, sampling.jitter, span.shape) * span
        return np.clip(moved, margin, size - margin)

    def _extra_augmentation(self, entries: Sequence[Entry], batch: Batch) -> Batch:
        """Return the batch. A subclass adds augmentation of its own here."""
        return batch
