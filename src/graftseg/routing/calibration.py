"""Calibrating the router: an expert's supports, and the distance up to which it accepts a scan, from its own data."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from graftseg.config.routing import CalibrationSettings, RouterSettings
from graftseg.config.sources import Architecture
from graftseg.networks.cache import ModelCache
from graftseg.routing.features import Features, ScanMetadata, encode, resized, thumbnails
from graftseg.routing.supports import AUGMENTED_SCANS, FEWEST_PATIENTS, Supports
from graftseg.scans import Scan
from graftseg.scans.modality import acquired_axis
from graftseg.store.records import MAX_THRESHOLD, Backbone, Limits, Range, Size

# With DINOv2-S, another kind of scan begins at much the same distance whatever the expert's own scans are like. It
# lies further out the fewer patients there are. The key says whether the scans are single slices, and whether the
# features are the last block's. The value is that distance as it was measured, and what one patient adds to it.
_OTHER_KIND = {(True, True): (0.76, 0.7), (True, False): (0.35, 0.45), (False, False): (0.23, 0.11)}
_MEASURED_BLOCK, _LAST_BLOCK = 6, 12

# For any other encoder, a log-normal fit gives the threshold. Its deviation is shrunk towards this prior.
_PRIOR_DEVIATION = 0.15  # of log distances; on public MRI, CT and skin sets it runs from 0.10 to 0.20
_PRIOR_CASES = 12  # the number of cases that the prior counts for


def has_known_scale(encoder: Architecture) -> bool:
    """Return whether these are the first blocks of DINOv2-S, whose distances between kinds of scan were measured."""
    return (encoder.width, encoder.patch_px, encoder.grid, encoder.blocks) == (384, 14, 37, _MEASURED_BLOCK)


class Calibration:
    """Collects an expert's supports. Add the training scans one by one, each patient's first before any second.

    `cases` is about the number of scans to come. `whole_encoder` returns the `encoder` with any further blocks, whose
    features tell kinds of 2D images apart much better. They gain nothing for volumes.
    """

    def __init__(
        self,
        encoder: Backbone,
        whole_encoder: Callable[[], Backbone],
        router: RouterSettings,
        cases: int,
        cache: ModelCache,
    ) -> None:
        self._encoder, self._whole_encoder, self._cache = encoder, whole_encoder, cache
        self._router, self._settings, self._keeps_slices = router, router.calibration, router.method == "neighbours"
        self._pooled_block: int | None = None
        self._triples = min(math.ceil(self._settings.extra_slices / 3 / cases), self._settings.most_slice_triples)
        self._patients: dict[str, int] = {}
        self._metadata: dict[object, ScanMetadata] = {}
        self._scans: list[tuple[Features, int]] = []
        self._copies: list[list[Features]] = []
        self._extras: list[tuple[Features, int]] = []  # triples of a volume's slices, or crops of a 2D image
        self._thumbnails = 0

    def add(self, case: object, scan: Scan, patient: str) -> None:
        """Add one training scan, unless its `case` has been added already."""
        if case in self._metadata:
            return
        self._metadata[case] = ScanMetadata.of(scan)
        most_scans = self._router.supports + self._settings.extra_scans
        if len(self._scans) >= most_scans or self._thumbnails >= self._settings.most_thumbnails:
            return
        number, images = self._patients.setdefault(patient, len(self._patients)), thumbnails(scan)
        if not self._scans and len(images) == 1:
            self._use_whole_encoder()
        self._thumbnails += len(images)
        self._scans.append((self._encoded(images), number))
        is_augmented = len(self._scans) <= AUGMENTED_SCANS and self._router.method != "nearest"
        copies = _augmented(images) if is_augmented else []
        if self._keeps_slices and not scan.is_2d:
            copies = copies[:-1]  # a transposed volume has to stand out, so that it gets reoriented
        self._copies.append([self._encoded(each) for each in copies])
        count = scan.geometry.shape[acquired_axis(scan)]
        if self._keeps_slices and count > len(images) and 3 * len(self._extras) < self._settings.extra_slices:
            depths = (np.arange(3 * self._triples) + 0.5) / (3 * self._triples)
            self._extras += [(self._encoded(thumbnails(scan, group)), number) for group in depths.reshape(-1, 3)]

    def add_part(self, part: Scan, patient: str) -> None:
        """Add a crop of a training image, so that such crops count as the same kind of scan."""
        if self._keeps_slices and len(self._extras) < self._settings.most_crops and patient in self._patients:
            self._extras.append((self._encoded(thumbnails(part)), self._patients[patient]))

    def supports(self) -> Supports:
        """Return the supports from the scans so far, with their threshold."""
        tensors, settings, patients = self._tensors(), self._settings, len(self._patients)
        sizes: dict[Size, list[float]] = {}
        for metadata in self._metadata.values():
            for name, size in metadata.sizes_mm.items():
                sizes.setdefault(name, []).append(size)
        limits = Limits(
            encoder=self._encoder,
            pooled_block=self._pooled_block,
            threshold=1,
            hounsfield=_agreed([metadata.hounsfield for metadata in self._metadata.values()]),
            colour=_agreed([metadata.colour for metadata in self._metadata.values()]),
            sizes_mm={name: Range(low=min(found), high=max(found)) for name, found in sizes.items()},
        )
        own = self._left_out(tensors, limits)
        if not (self._keeps_slices and has_known_scale(limits.pooling_encoder.architecture)):
            threshold = settings.distance_scale * log_normal_threshold(own, settings)
            return Supports(tensors, self._router, limits.replace(threshold=min(threshold, MAX_THRESHOLD)))
        has_tail = patients >= settings.quantile_patients
        farthest = settings.quantile_margin * float(np.quantile(own, 0.99)) if has_tail else 0.0
        threshold = settings.distance_scale * max(self._other_kind(self._pooled_block is not None), farthest)
        # Few patients understate how far the next one may lie.
        usual = min(farthest * (1 + 4 / patients) / threshold if has_tail else 1, settings.most_usual_share)
        return Supports(tensors, self._router, limits.replace(threshold=min(threshold, MAX_THRESHOLD), usual=usual))

    def accepted_share(self, other: Supports) -> float | None:
        """Return the share of another expert's training scans that would be accepted, or None if that is unknown."""
        distances = other.distances_from(self.supports())
        if not distances:
            return None
        if math.isnan(distances[0].own):
            known = has_known_scale(other.limits.pooling_encoder.architecture)
            limit = self._other_kind(False) if known else distances[0].supports.limits.threshold
            return float(np.mean([distance.pooled <= limit for distance in distances]))
        return float(np.mean([distance.ratio <= 1 for distance in distances]))

    def _other_kind(self, at_last_block: bool) -> float:
        """Return the distance at which another kind of scan begins."""
        is_single_slice = self._thumbnails == len(self._scans)
        least, per_patient = _OTHER_KIND[is_single_slice or at_last_block, at_last_block]
        return least + per_patient / max(len(self._patients), FEWEST_PATIENTS)

    def _use_whole_encoder(self) -> None:
        if self._keeps_slices and has_known_scale(self._encoder.architecture):
            whole = self._whole_encoder()
            if whole.architecture.blocks == _LAST_BLOCK:
                self._encoder, self._pooled_block = whole, _MEASURED_BLOCK

    def _encoded(self, images: Tensor) -> Features:
        return encode(images, self._cache.encoder(self._encoder), self._router.method, self._pooled_block)

    def _tensors(self) -> dict[str, Tensor]:
        scans = self._scans[: self._router.supports]
        if not self._keeps_slices:
            copied = zip(scans, self._copies, strict=False)
            return {"supports": torch.stack([each.pooled for (scan, _), copies in copied for each in (scan, *copies)])}
        groups = [(features, patient, index) for index, (features, patient) in enumerate(scans)]
        groups += [(copy, patient, -1) for (_, patient), own in zip(scans, self._copies, strict=False) for copy in own]
        groups += [(features, patient, -1) for features, patient in self._extras]
        rows = [(row, *numbers) for each, *numbers in groups if each.slices is not None for row in each.slices]
        slices, slice_patients, slice_scans = zip(*rows, strict=True)
        return {
            "supports": torch.stack([features.pooled for features, _ in scans]).half(),
            "patients": torch.tensor([patient for _, patient in scans]),
            "slices": torch.stack(slices).half(),
            "slice_patients": torch.tensor(slice_patients),
            "slice_scans": torch.tensor(slice_scans),
        }

    def _left_out(self, tensors: dict[str, Tensor], limits: Limits) -> list[float]:
        """Return each scan's distance from the supports of all other patients. The extra scans count too."""
        patients = torch.tensor([patient for _, patient in self._scans[: self._router.supports]])
        grouped = Supports(tensors | {"patients": patients}, self._router, limits)
        scans = (scan for scan in self._scans if grouped.patients > 1)
        return [grouped.distance(features, grouped.metadata, patient).own for features, patient in scans]


def _augmented(images: Tensor) -> list[Tensor]:
    """Return blurred, noisy, zoomed and transposed copies. They show which differences do not make another kind."""
    side = images.shape[-1]
    noise = torch.randn(len(images), 1, side, side, generator=torch.Generator().manual_seed(0))
    inner = slice(side // 8, -side // 8)
    return [resized(images, side // 4), images + 0.2 * noise, images[..., inner, inner], images.mT]


def log_normal_threshold(distances: Sequence[float], settings: CalibrationSettings) -> float:
    """Return a distance in the upper tail of a log-normal fit. It fits quantiles, so an outlier cannot widen it."""
    if len(distances) < 3:
        return settings.default_distance
    middle, upper = np.quantile(np.log(np.maximum(distances, 1e-6)), [0.5, 0.9])
    count = len(distances)
    deviation = (count * (upper - middle) / 1.28 + _PRIOR_CASES * _PRIOR_DEVIATION) / (count + _PRIOR_CASES)
    return max(math.exp(middle + settings.deviations * deviation * math.sqrt(1 + 1 / count)), settings.least_distance)


def _agreed(answers: Sequence[bool]) -> bool | None:
    """Return the answer if all scans gave the same one, and else None."""
    return answers[0] if len(set(answers)) == 1 else None
