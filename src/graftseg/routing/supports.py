"""An expert's support features, and a scan's distance from them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from graftseg.config.routing import RouterSettings
from graftseg.networks.cache import ModelCache
from graftseg.routing.features import Features, ScanMetadata
from graftseg.store.records import Expert, Limits, Size

AUGMENTED_SCANS, AUGMENTATIONS = 4, 4
"""With the method "spread", each of the first few scans is followed by this many augmented copies."""

FEWEST_PATIENTS = 2.5
"""Distances to fewer patients' supports are hardly longer than to this many."""

_PER_PATIENT = 0.6  # measured: distances to n patients' supports are longer by 1 + this / n

# The factor by which a size may fall below, and rise above, all of an expert's scans at no cost. A finer
# scan of the same kind is ordinary; a coarser one, or one that covers more or less, hints at another protocol.
_SLACK: dict[Size, tuple[float, float]] = {
    "pixel": (4, 2),
    "slice": (math.inf, 2),
    "field_of_view": (1.25, 1.5),
    "length": (1.25, 1.25),
}
_MOST_FOR_A_PART = 1.4


@dataclass(frozen=True, eq=False)
class Supports:
    """An expert's support features. `tensors` are those of its file of supports.

    "supports" has the pooled feature of each scan. The method "neighbours" adds a feature for each of many "slices",
    and numbers that group them. "patients" has each scan's patient, and "slice_patients" each slice's. "slice_scans"
    has the scan of each slice that routing would use as a thumbnail, and -1 for the other slices.
    """

    tensors: Mapping[str, Tensor]
    settings: RouterSettings
    limits: Limits

    def distance(self, features: Features, metadata: ScanMetadata, without: int = -1) -> Distance:
        """Return a scan's distance from the supports, leaving out those of the patient `without`.

        The distance by the expert's own method is NaN if `features` are not of the kind that it needs.
        """
        settings, (pooled, patients) = self.settings, self._scans
        pooled, own = pooled[patients != without], math.nan
        if settings.method == "nearest":
            own = float((pooled - features.pooled).norm(dim=1).min())
        elif settings.method == "spread":
            own = (self._mahalanobis if without < 0 else Mahalanobis(pooled, settings.ridge)).distance(features.pooled)
        elif features.slices is not None and features.slices.shape[1] == self._slices.shape[1]:
            slices = self._slices if without < 0 else self._slices[self.tensors["slice_patients"] != without]
            own = neighbour_distance(features.slices, slices, settings.neighbours)
        factor = self._penalty(metadata)
        by_pooled = neighbour_distance(features.pooled[None], pooled, settings.neighbours)
        return Distance(self, own * factor, by_pooled * factor)

    def _penalty(self, metadata: ScanMetadata) -> float:
        """Return the factor, 1 or more, by which an unusual modality or size lengthens a scan's distance."""
        limits, settings = self.limits, self.settings
        differences = limits.hounsfield not in (None, metadata.hounsfield), limits.colour not in (None, metadata.colour)
        factor = settings.modality_penalty ** sum(differences)
        for name, size in metadata.sizes_mm.items():
            # A CT runs as far along the body as the question needs, so its length says nothing of its kind.
            if (known := limits.sizes_mm.get(name)) and not (name == "length" and metadata.hounsfield):
                below, above = _SLACK[name]
                small, large = (math.sqrt(max(1, x)) for x in (known.low / size / below, size / known.high / above))
                if name == "length":  # a part of a scan is of the same kind, which its slices can show
                    small = 1 if settings.method == "neighbours" else min(small, _MOST_FOR_A_PART)
                factor *= (small * large) ** settings.size_penalty
        return factor

    def scans(self) -> Iterator[tuple[Features, int]]:
        """Yield the features of each training scan, as routing would compute them, and the number of its patient."""
        keeps_slices = self.settings.method == "neighbours"
        for index, (pooled, patient) in enumerate(zip(*self._scans, strict=True)):
            slices = self._slices[self.tensors["slice_scans"] == index] if keeps_slices else None
            yield Features(pooled, slices), int(patient)

    @cached_property
    def metadata(self) -> ScanMetadata:
        """The metadata of a typical training scan."""
        sizes_mm = {name: math.sqrt(known.low * known.high) for name, known in self.limits.sizes_mm.items()}
        return ScanMetadata(bool(self.limits.hounsfield), bool(self.limits.colour), sizes_mm)

    @cached_property
    def patients(self) -> int:
        return len(self._scans[1].unique())

    @property
    def sparseness(self) -> float:
        """The factor by which all distances are longer than they would be to the supports of many patients."""
        return 1 + _PER_PATIENT / max(self.patients, FEWEST_PATIENTS)

    def left_out(self) -> list[Distance]:
        """Return each training scan's distance from the other patients' supports. One patient alone gives none."""
        return [self.distance(scan, self.metadata, patient) for scan, patient in self.scans() if self.patients > 1]

    def distances_from(self, other: Supports) -> list[Distance]:
        """Return each training scan's distance from `other`, or nothing if their features cannot be compared."""
        if self.pooled_feature != other.pooled_feature:
            return []
        return [other.distance(scan, self.metadata) for scan, _ in self.scans()]

    @cached_property
    def pooled_feature(self) -> object:
        """A key that is equal for two experts whose pooled features can be compared."""
        encoder = self.limits.pooling_encoder
        return encoder.source.name, encoder.source.revision, encoder.architecture, self.settings.method == "nearest"

    @cached_property
    def _scans(self) -> tuple[Tensor, Tensor]:
        """The pooled feature and the patient of each training scan, without the augmented copies."""
        pooled = self.tensors["supports"].float()
        if self.settings.method == "spread":
            index = torch.arange(len(pooled))
            pooled = pooled[(index % (1 + AUGMENTATIONS) == 0) | (index >= AUGMENTED_SCANS * (1 + AUGMENTATIONS))]
        return pooled, self.tensors.get("patients", torch.arange(len(pooled)))

    @cached_property
    def _slices(self) -> Tensor:
        return self.tensors["slices"].float()

    @cached_property
    def _mahalanobis(self) -> Mahalanobis:
        return Mahalanobis(self.tensors["supports"], self.settings.ridge)


@dataclass(frozen=True)
class Distance:
    """A scan's distance from `supports`: by their `own` method, and by the `pooled` feature that all methods keep."""

    supports: Supports
    own: float
    pooled: float

    @property
    def ratio(self) -> float:
        """The distance as a multiple of the largest that is accepted."""
        return self.own / self.supports.limits.threshold

    def relative_to(self, other: Distance) -> float:
        """Return the ratio of this distance to the other, by the best measure that both experts have."""
        ours, theirs = self.supports, other.supports
        method, encoder = ours.settings.method, ours.limits.encoder.architecture
        if ours.pooled_feature != theirs.pooled_feature:
            pair = self.ratio, other.ratio
        elif (method, encoder) != (theirs.settings.method, theirs.limits.encoder.architecture):
            pair = self.pooled, other.pooled
        elif method == "neighbours":
            pair = self.own / ours.sparseness, other.own / theirs.sparseness
        else:
            pair = self.own, other.own
        return (pair[0] + 1e-3) / (pair[1] + 1e-3)


def neighbour_distance(slices: Tensor, supports: Tensor, neighbours: int) -> float:
    """Return the length of the mean step from each slice's nearest supports to that slice. Both are (count, width).

    What is particular to one slice cancels out in the mean, and what sets the whole scan apart remains.
    """
    distances, nearest = torch.cdist(slices, supports).topk(min(neighbours, len(supports)), largest=False)
    expected = F.normalize((supports[nearest] / (distances[..., None].square() + 1e-6)).sum(1), dim=1)
    return float((slices - expected).mean(0).norm())


class Mahalanobis:
    """A Mahalanobis distance from the supports' mean with a ridge, computed in its dual form.

    It discounts the directions in which the supports differ among themselves.
    """

    def __init__(self, supports: Tensor, ridge: float) -> None:
        self._origin = supports.double().mean(0)
        self._centred = supports.double() - self._origin
        gram = self._centred @ self._centred.T
        gram.diagonal().add_(ridge * gram.diagonal().mean() + 1e-9)
        self._factor = torch.linalg.cholesky(gram)

    def distance(self, feature: Tensor) -> float:
        offset = feature.double() - self._origin
        explained = torch.linalg.solve_triangular(self._factor, self._centred @ offset[:, None], upper=False)
        return float((offset.square().sum() - explained.square().sum()).clamp(min=0).sqrt())


def supports_of(expert: Expert, cache: ModelCache) -> Supports:
    """Return a stored expert's supports. They are read only once."""

    def read() -> Supports:
        return Supports(cache.tensors(expert.acceptance.supports), expert.recipe.router, expert.acceptance)

    return cache.cached(expert.weights, (Supports, expert.name), read)
