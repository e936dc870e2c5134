"""Crops for adapting: restyled, with the target's channels, and drawn where false organs appear."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graftseg.config.plan import Plan
from graftseg.transforms.augmentation import IntensityChange, change_intensity
from graftseg.transforms.domain_randomisation import DomainRandomisation
from graftseg.transforms.sampling import Batch, Sampler
from graftseg.transforms.slice_cache import Entry, SliceCache

_ON_STRAYS = 0.2
_BEYOND_ENDS = 0.25
_DARK_BACKGROUND = 0.1  # of a scan
_TARGET_STYLED = 0.6  # of the source's share


@dataclass(frozen=True)
class Domain:
    """Cached scans, of whose crops the share `styled` get a random look."""

    cache: SliceCache
    entries: Sequence[Entry]
    style: DomainRandomisation
    styled: float

    def less_styled(self, share: float) -> Domain:
        return replace(self, styled=self.styled * share)


def domains(
    source: tuple[SliceCache, Sequence[Entry]] | None, target: tuple[SliceCache, Sequence[Entry]], styled: float
) -> tuple[Domain | None, Domain]:
    """The source's looks stray far, to take in the target's. The target's need only hide the teacher's errors."""

    def is_on_dark(entries: Sequence[Entry]) -> bool:
        return median(entry.dark_share for entry in entries) > _DARK_BACKGROUND

    near = Domain(*target, DomainRandomisation(0, 0, is_on_dark(target[1])), styled * _TARGET_STYLED)
    if source is None:
        return None, near
    keeps_dark = near.style.keeps_dark and is_on_dark(source[1])
    return Domain(*source, DomainRandomisation(0.15 if keeps_dark else 0.3, 0.5, keeps_dark), styled), near


class DomainSampler(Sampler):
    """Tone is changed last, since a style needs to know what was darkest."""

    _OUTSIDE = "border"

    def __init__(self, domain: Domain, plan: Plan, covers: NDArray[np.bool_], rng: np.random.Generator) -> None:
        self.domain, self._channels, self._augmentation = domain, plan.preprocessing.channels, plan.augmentation
        plan = plan.replace(
            preprocessing=domain.cache.preprocessing, augmentation=plan.augmentation.replace(intensity=0)
        )
        super().__init__(domain.cache, domain.entries, covers, plan, rng, (), torch.device("cpu"))
        self._false_positives = [
            (entry, entry.false_positives) for entry in domain.entries if entry.false_positives is not None
        ]

    def _pick(self) -> tuple[Entry, int, NDArray[np.float64]]:
        rng = self.rng
        if self._false_positives and rng.random() < _ON_STRAYS:
            entry, false_positives = self._false_positives[rng.integers(len(self._false_positives))]
            index, y, x = false_positives[rng.integers(len(false_positives))]
            return entry, int(index), np.array([x, y], float)
        entry, index, point = super()._pick()
        if entry.foreground and rng.random() < _BEYOND_ENDS:  # what follows an organ, in its place, is taken for it
            length = median(int(np.ptp(places[:, 0])) for places in entry.foreground.values())
            index = np.clip(index + round(rng.uniform(-0.8, 0.8) * length), 0, entry.slicing.count - 1)
        return entry, int(index), point

    def _finished(self, entries: Sequence[Entry], batch: Batch) -> Batch:
        images = torch.stack(list(map(self._styled, entries, batch.images, batch.targets, strict=True)))
        changes = [IntensityChange.draw(self._augmentation, self._channels, self.rng) for _ in entries]
        return replace(batch, images=change_intensity(images, changes))

    def _styled(self, entry: Entry, planes: Tensor, targets: Tensor) -> Tensor:
        rng, style, is_styled = self.rng, self.domain.style, self.rng.random() < self.domain.styled
        channels, darkest = planes.reshape(len(entry.darkest), -1, *planes.shape[1:]), float(entry.darkest.mean())
        if len(channels) != self._channels or (
            len(channels) > 1 and is_styled and style.inverted and rng.random() < 0.5
        ):
            mixing = torch.from_numpy(rng.dirichlet(np.ones(len(channels)), self._channels)).float()
            channels = torch.tensordot(mixing, channels, 1)
        if is_styled:
            groups = channels if style.inverted and rng.random() < 0.5 else [channels.flatten(0, 1)]
            channels = torch.stack([style.apply(group, targets, darkest, rng) for group in groups])
        return channels.flatten(0, 1)
