"""An expert's support features, and a scan's distance from them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from graftseg.networks.cache import ModelCache
from graftseg.routing.features import Features, ScanMetadata
from graftseg.store.records import Expert, Limits, Size

AUGMENTED_SCANS, AUGMENTATIONS = 4, 4
"""With the method "spread", each of the first few scans is followed by this many changed copies."""

FEWEST_PATIENTS = 2.5
"""Distances to fewer patients' supports are hardly longer than to this many."""

_PER_PATIENT = 0.6
_NEIGHBOURS = 5
_RIDGE = 0.3
# The factor by which a size may fall below, and rise above, all of an expert's scans at no cost. A finer
# scan of the same kind is ordinary; a coarser one, or one that covers more or less, hints at another protocol.
_SLACK: dict[Size, tuple[float, float]] = {
    "pixel": (4, 2),
    "slice": (math.inf, 2),
    "field_of_view": (1.25, 1.5),
    "length": (1.25, 1.25),
}
_MOST_FOR_A_PART = 1.4
_OTHER_MODALITY = 2.0


@dataclass(frozen=True, eq=False)
class Supports:
    """`tensors` are those of an expert's file of supports.

    "supports" has the pooled feature of each scan. The method "neighbours" adds a feature for each of many "slices",
    and numbers that group them: "patients" for the scans, "slice_patients" for the slices, and "slice_scans", which
    gives the scan for the slices that routing would look at, and -1 for the others.
    """

    tensors: Mapping[str, Tensor]
    method: str
    limits: Limits

    def distance(self, features: Features, metadata: ScanMetadata, without: int = -1) -> Distance:
        """`without` leaves one patient's supports out. A distance that `features` do not allow is NaN."""
        pooled, patients = self._scans
        pooled, own = pooled[patients != without], math.nan
        if self.method == "nearest":
            own = float((pooled - features.pooled).norm(dim=1).min())
        elif self.method == "spread":
            own = (self._spread if without < 0 else Spread(pooled)).distance(features.pooled)
        elif features.slices is not None and features.slices.shape[1] == self._slices.shape[1]:
            slices = self._slices if without < 0 else self._slices[self.tensors["slice_patients"] != without]
            own = neighbour_distance(features.slices, slices)
        factor = self.penalty(metadata)
        return Distance(self, own * factor, neighbour_distance(features.pooled[None], pooled) * factor)

    def penalty(self, metadata: ScanMetadata) -> float:
        """The factor, 1 or more, by which an unusual modality or size lengthens a scan's distance."""
        limits, factor = self.limits, 1.0
        if limits.hounsfield not in (None, metadata.hounsfield):
            factor *= _OTHER_MODALITY
        if limits.colour not in (None, metadata.colour):
            factor *= _OTHER_MODALITY
        for name, size in metadata.sizes_mm.items():
            # CT runs as far along the body as the question needs, so its length says nothing of its kind.
            if (known := limits.sizes_mm.get(name)) and not (name == "length" and metadata.hounsfield):
                below, above = _SLACK[name]
                small, large = (math.sqrt(max(1, x)) for x in (known.low / size / below, size / known.high / above))
                if name == "length":  # a part of a scan is of the same kind, which its slices can show
                    small = 1 if self.method == "neighbours" else min(small, _MOST_FOR_A_PART)
                factor *= small * large
        return factor

    def scans(self) -> Iterator[tuple[Features, int]]:
        """The features of each training scan, as routing would compute them, and the number of its patient."""
        for index, (pooled, patient) in enumerate(zip(*self._scans, strict=True)):
            slices = self._slices[self.tensors["slice_scans"] == index] if self.method == "neighbours" else None
            yield Features(pooled, slices), int(patient)

    @cached_property
    def metadata(self) -> ScanMetadata:
        """Those of a typical training scan."""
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
        """Each training scan's distance as a new patient would have it. Empty if there is only one patient."""
        return [self.distance(scan, self.metadata, patient) for scan, patient in self.scans() if self.patients > 1]

    def distances_from(self, other: Supports) -> list[Distance]:
        """How far each of these training scans lies from `other`. Empty if their features are not comparable."""
        if self.pooled_feature != other.pooled_feature:
            return []
        return [other.distance(scan, self.metadata) for scan, _ in self.scans()]

    @cached_property
    def pooled_feature(self) -> object:
        """Equal for two experts whose pooled features can be compared."""
        encoder = self.limits.pooling_encoder
        return encoder.source.name, encoder.source.revision, encoder.architecture, self.method == "nearest"

    @cached_property
    def _scans(self) -> tuple[Tensor, Tensor]:
        pooled = self.tensors["supports"].float()
        if self.method == "spread":
            index = torch.arange(len(pooled))
            pooled = pooled[(index % (1 + AUGMENTATIONS) == 0) | (index >= AUGMENTED_SCANS * (1 + AUGMENTATIONS))]
        return pooled, self.tensors.get("patients", torch.arange(len(pooled)))

    @cached_property
    def _slices(self) -> Tensor:
        return self.tensors["slices"].float()

    @cached_property
    def _spread(self) -> Spread:
        return Spread(self.tensors["supports"])


@dataclass(frozen=True)
class Distance:
    """A scan's distance from `supports`: by their `own` method, and by the `pooled` feature that all methods keep."""

    supports: Supports
    own: float
    pooled: float

    @property
    def ratio(self) -> float:
        """Up to 1, the scan is accepted."""
        return self.own / self.supports.limits.threshold

    def relative_to(self, other: Distance) -> float:
        """Below 1 if the scan is nearer to these supports than to the other's, by the best measure that both have."""
        ours, theirs = self.supports, other.supports
        if ours.pooled_feature != theirs.pooled_feature:
            pair = self.ratio, other.ratio
        elif (ours.method, ours.limits.encoder.architecture) != (theirs.method, theirs.limits.encoder.architecture):
            pair = self.pooled, other.pooled
        elif ours.method == "neighbours":
            pair = self.own / ours.sparseness, other.own / theirs.sparseness
        else:
            pair = self.own, other.own
        return (pair[0] + 1e-3) / (pair[1] + 1e-3)


def neighbour_distance(slices: Tensor, supports: Tensor) -> float:
    """The length of the mean step from each slice's nearest supports to that slice. Both are (count, width).

    What is particular to one slice cancels out in the mean, and what sets the whole scan apart remains.
    """
    distances, nearest = torch.cdist(slices, supports).topk(min(_NEIGHBOURS, len(supports)), largest=False)
    expected = F.normalize((supports[nearest] / (distances[..., None].square() + 1e-6)).sum(1), dim=1)
    return float((slices - expected).mean(0).norm())


class Spread:
    """Measures from the supports' mean, and discounts the directions in which they differ among themselves.

    This is a Mahalanobis distance with a ridge, in its dual form.
    """

    def __init__(self, supports: Tensor) -> None:
        self._origin = supports.double().mean(0)
        self._centred = supports.double() - self._origin
        gram = self._centred @ self._centred.T
        gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + 1e-9)
        self._factor = torch.linalg.cholesky(gram)

    def distance(self, feature: Tensor) -> float:
        offset = feature.double() - self._origin
        explained = torch.linalg.solve_triangular(self._factor, self._centred @ offset[:, None], upper=False)
        return float((offset.square().sum() - explained.square().sum()).clamp(min=0).sqrt())


def supports_of(expert: Expert, cache: ModelCache) -> Supports:
    def read() -> Supports:
        return Supports(cache.tensors(expert.acceptance.supports), expert.recipe.router.method, expert.acceptance)

    return cache.cached(expert.weights, (Supports, expert.name), read)
