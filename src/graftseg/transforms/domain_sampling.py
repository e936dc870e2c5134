"""Training crops for `adapt`: domain-randomised, with the target's channels, and often on false positives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graftseg.config.adaptation import CropSettings, RandomisationSettings
from graftseg.config.plan import Plan
from graftseg.transforms.augmentation import IntensityChange, change_intensity
from graftseg.transforms.domain_randomisation import DomainRandomisation
from graftseg.transforms.randomness import RunGenerator
from graftseg.transforms.sampling import Batch, Sampler
from graftseg.transforms.slice_cache import Entry, SliceCache

CachedScans = tuple[SliceCache, Sequence[Entry]]


@dataclass(frozen=True)
class Domain:
    """The cached scans of the source or the target. The share `randomised` of their crops get the `randomisation`."""

    cache: SliceCache
    entries: Sequence[Entry]
    randomisation: DomainRandomisation
    randomised: float

    def less_randomised(self, factor: float) -> Domain:
        return replace(self, randomised=self.randomised * factor)


def domains(
    source: CachedScans | None, target: CachedScans, randomised: float, settings: RandomisationSettings
) -> tuple[Domain | None, Domain]:
    """Return the source domain, if there is one, and the target domain.

    The source is randomised strongly, so that it covers the target's appearance. The target is randomised mildly, only
    to keep the student from copying the teacher's errors.
    """

    def has_dark_background(entries: Sequence[Entry]) -> bool:
        return median(entry.dark_share for entry in entries) > settings.dark_background

    mild = settings.replace(inversion_probability=0, structure_probability=0, channel_probability=0)
    is_dark = has_dark_background(target[1])
    target_domain = Domain(*target, DomainRandomisation(mild, is_dark), randomised * settings.target_share)
    if source is None:
        return None, target_domain
    if keeps_dark := is_dark and has_dark_background(source[1]):
        settings = settings.replace(inversion_probability=settings.inversion_probability / 2)
    return Domain(*source, DomainRandomisation(settings, keeps_dark), randomised), target_domain


class DomainSampler(Sampler):
    """It applies intensity augmentation last, since domain randomisation needs to know which pixels were darkest."""

    _PADDING_MODE = "border"

    def __init__(
        self, domain: Domain, plan: Plan, covers: NDArray[np.bool_], rng: RunGenerator, settings: CropSettings
    ) -> None:
        self._domain, self._settings = domain, settings
        self._channels, self._augmentation = plan.preprocessing.channels, plan.augmentation
        spatial = plan.augmentation.replace(intensity=0)
        plan = plan.replace(preprocessing=domain.cache.preprocessing, augmentation=spatial)
        super().__init__(domain.cache, domain.entries, covers, plan, rng, (), torch.device("cpu"))
        self._false_positives = [(e, e.false_positives) for e in domain.entries if e.false_positives is not None]

    def _pick(self) -> tuple[Entry, int, NDArray[np.float64]]:
        rng = self.rng
        if self._false_positives and rng.random() < self._settings.on_false_positives:
            entry, voxels = self._false_positives[rng.integers(len(self._false_positives))]
            index, y, x = voxels[rng.integers(len(voxels))]
            return entry, int(index), np.array([x, y], float)
        entry, index, point = super()._pick()
        # Tissue that takes an organ's position in the slices beyond its ends is easily mistaken for it.
        if entry.foreground and rng.random() < self._settings.beyond_ends:
            length = median(int(np.ptp(voxels[:, 0])) for voxels in entry.foreground.values())
            index = np.clip(index + round(rng.uniform(-0.8, 0.8) * length), 0, entry.slicing.count - 1)
        return entry, int(index), point

    def _extra_augmentation(self, entries: Sequence[Entry], batch: Batch) -> Batch:
        images = torch.stack(list(map(self._randomised, entries, batch.images, batch.targets, strict=True)))
        changes = [IntensityChange.sample(self._augmentation, self._channels, self.rng) for _ in entries]
        return replace(batch, images=change_intensity(images, changes, self.rng))

    def _randomised(self, entry: Entry, planes: Tensor, targets: Tensor) -> Tensor:
        """Mix one crop's channels into as many as the target has, and give it the domain randomisation."""
        rng, randomisation = self.rng, self._domain.randomisation
        is_randomised = rng.random() < self._domain.randomised
        probability = randomisation.settings.channel_probability if is_randomised else 0
        channels, darkest = planes.reshape(len(entry.darkest), -1, *planes.shape[1:]), float(entry.darkest.mean())
        if len(channels) != self._channels or (len(channels) > 1 and probability and rng.random() < probability):
            mixing = torch.from_numpy(rng.dirichlet(np.ones(len(channels)), self._channels)).float()
            channels = torch.tensordot(mixing, channels, 1)
        if is_randomised:
            groups = channels if probability and rng.random() < probability else [channels.flatten(0, 1)]
            channels = torch.stack([randomisation.apply(group, targets, darkest, rng) for group in groups])
        return channels.flatten(0, 1)
