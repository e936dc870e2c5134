"""An expert's support features, and the distance up to which it accepts a scan, from its own data alone."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from graftseg.config.routing import RouterSettings
from graftseg.config.sources import Architecture
from graftseg.networks.cache import ModelCache
from graftseg.routing.features import Features, ScanMetadata, encode, resized, thumbnails
from graftseg.routing.supports import AUGMENTED_SCANS, FEWEST_PATIENTS, Supports
from graftseg.scans import Scan
from graftseg.scans.modality import acquired_axis
from graftseg.store.records import Backbone, Limits, Range, Size

_EXTRA_SCANS = 32  # beyond the supports; they only help to set the threshold
_MOST_THUMBNAILS = 200  # of those that routing looks at
_OTHER_SLICES = 160  # shared among the volumes, so that a part of a scan has neighbours too
_MOST_SLICE_GROUPS = 6
_MOST_PARTS = 24

# With DINOv2-S, another kind of scan begins at much the same distance whatever the expert's own scans are like. It
# lies further out the fewer patients there are. By (single slices, last block): that distance, and what one patient
# adds to it.
_OTHER_KIND = {(True, True): (0.76, 0.7), (True, False): (0.35, 0.45), (False, False): (0.23, 0.11)}
_MEASURED_BLOCK, _LAST_BLOCK = 6, 12
_PATIENTS_FOR_A_TAIL = 10
_BEYOND_OWN = 1.1
_USUAL_WITHOUT_A_TAIL = 0.95

# For any other encoder, the threshold comes from the expert's own distances alone.
_DEVIATIONS = 3.8
_USUAL_SCATTER = 0.15  # of log distances; on public MRI, CT and skin sets it runs from 0.10 to 0.20
_USUAL_WEIGHT = 12  # cases' worth of trust in that figure
# Neither a set of near copies nor one of two scans shows how far the next ordinary scan may lie.
_LEAST_THRESHOLD = 0.15
_BLIND_THRESHOLD = 0.4


def has_known_scale(encoder: Architecture) -> bool:
    """Whether these are the first blocks of DINOv2-S, for which distances between kinds of scan were measured."""
    return (encoder.width, encoder.patch_px, encoder.grid, encoder.blocks) == (384, 14, 37, _MEASURED_BLOCK)


class Calibration:
    """Shown the training scans one by one, with each patient's first scan before anyone's second.

    `cases` is about the number of scans to come. `whole_encoder` gives the `encoder` with any further blocks, whose
    features tell kinds of 2D images apart much better. They gain nothing for volumes.
    """

    def __init__(
        self,
        encoder: Backbone,
        whole_encoder: Callable[[], Backbone],
        matching: RouterSettings,
        cases: int,
        cache: ModelCache,
    ) -> None:
        self._encoder, self._whole_encoder, self._matching, self._cache = encoder, whole_encoder, matching, cache
        self._pooled_block: int | None = None
        self._slice_groups = min(math.ceil(_OTHER_SLICES / 3 / cases), _MOST_SLICE_GROUPS)
        self._patients: dict[str, int] = {}
        self._metadata: dict[object, ScanMetadata] = {}
        self._scans: list[tuple[Features, int]] = []
        self._copies: list[list[Features]] = []
        self._others: list[tuple[Features, int]] = []
        self._thumbnails, self._other_slices, self._parts = 0, 0, 0
        self._is_flat = True

    def add(self, case: object, scan: Scan, patient: str) -> None:
        """A `case` that it has been shown already is passed over."""
        if case in self._metadata:
            return
        self._metadata[case] = ScanMetadata.of(scan)
        if len(self._scans) >= self._matching.supports + _EXTRA_SCANS or self._thumbnails >= _MOST_THUMBNAILS:
            return
        number, images = self._patients.setdefault(patient, len(self._patients)), thumbnails(scan)
        if not self._scans and len(images) == 1:
            self._use_whole_encoder()
        self._thumbnails += len(images)
        self._is_flat &= len(images) == 1
        self._scans.append((self._encoded(images), number))
        is_augmented = len(self._scans) <= AUGMENTED_SCANS and self._matching.method != "nearest"
        copies = _augmented(images) if is_augmented else []
        if self._matching.method == "neighbours" and not scan.is_2d:
            copies = copies[:-1]  # a turned volume has to stand out, so that it gets turned back
        self._copies.append([self._encoded(each) for each in copies])
        count = scan.geometry.shape[acquired_axis(scan)]
        if self._matching.method == "neighbours" and count > len(images) and self._other_slices < _OTHER_SLICES:
            depths = (np.arange(3 * self._slice_groups) + 0.5) / (3 * self._slice_groups)
            self._others += [(self._encoded(thumbnails(scan, group)), number) for group in depths.reshape(-1, 3)]
            self._other_slices += len(depths)

    def add_part(self, part: Scan, patient: str) -> None:
        """A crop of a training image, so that such crops count as the same kind."""
        if self._matching.method == "neighbours" and self._parts < _MOST_PARTS and patient in self._patients:
            self._others.append((self._encoded(thumbnails(part)), self._patients[patient]))
            self._parts += 1

    def supports(self) -> Supports:
        """From the scans so far, with their threshold."""
        tensors, method = self._tensors(), self._matching.method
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
        own = self._left_out(Supports(tensors, method, limits))
        if method != "neighbours" or not has_known_scale(limits.pooling_encoder.architecture):
            return Supports(tensors, method, limits.replace(threshold=log_normal_threshold(own)))
        has_tail = len(self._patients) >= _PATIENTS_FOR_A_TAIL
        farthest = _BEYOND_OWN * float(np.quantile(own, 0.99)) if has_tail else 0.0
        threshold = max(self._other_kind(self._pooled_block is not None), farthest)
        # Few patients understate how far the next one may lie.
        usual = farthest * (1 + 4 / len(self._patients)) / threshold if has_tail else _USUAL_WITHOUT_A_TAIL
        changes = {"threshold": threshold, "usual": min(usual, _USUAL_WITHOUT_A_TAIL)}
        return Supports(tensors, method, limits.replace(**changes))

    def accepted_share(self, other: Supports) -> float | None:
        """Of another expert's training scans. None if their features cannot be compared."""
        distances = other.distances_from(self.supports())
        if not distances:
            return None
        if math.isnan(distances[0].own):
            known = has_known_scale(other.limits.pooling_encoder.architecture)
            limit = self._other_kind(False) if known else distances[0].supports.limits.threshold
            return float(np.mean([distance.pooled <= limit for distance in distances]))
        return float(np.mean([distance.ratio <= 1 for distance in distances]))

    def _other_kind(self, at_last_block: bool) -> float:
        least, per_patient = _OTHER_KIND[self._is_flat or at_last_block, at_last_block]
        return least + per_patient / max(len(self._patients), FEWEST_PATIENTS)

    def _use_whole_encoder(self) -> None:
        if self._matching.method == "neighbours" and has_known_scale(self._encoder.architecture):
            whole = self._whole_encoder()
            if whole.architecture.blocks == _LAST_BLOCK:
                self._encoder, self._pooled_block = whole, _MEASURED_BLOCK

    def _encoded(self, images: Tensor) -> Features:
        return encode(images, self._cache.encoder(self._encoder), self._matching.method, self._pooled_block)

    def _tensors(self) -> dict[str, Tensor]:
        scans = self._scans[: self._matching.supports]
        if self._matching.method != "neighbours":
            copied = zip(scans, self._copies, strict=False)
            return {"supports": torch.stack([each.pooled for (scan, _), copies in copied for each in (scan, *copies)])}
        groups = [(features, patient, index) for index, (features, patient) in enumerate(scans)]
        groups += [(copy, patient, -1) for (_, patient), own in zip(scans, self._copies, strict=False) for copy in own]
        groups += [(features, patient, -1) for features, patient in self._others]
        rows = [(row, *numbers) for each, *numbers in groups if each.slices is not None for row in each.slices]
        slices, slice_patients, slice_scans = zip(*rows, strict=True)
        return {
            "supports": torch.stack([features.pooled for features, _ in scans]).half(),
            "patients": torch.tensor([patient for _, patient in scans]),
            "slices": torch.stack(slices).half(),
            "slice_patients": torch.tensor(slice_patients),
            "slice_scans": torch.tensor(slice_scans),
        }

    def _left_out(self, supports: Supports) -> list[float]:
        """Each scan's distance as a new patient would have it: from the supports of all other patients."""
        patients = torch.tensor([patient for _, patient in self._scans[: self._matching.supports]])
        grouped = Supports({**supports.tensors, "patients": patients}, supports.method, supports.limits)
        scans = (scan for scan in self._scans if grouped.patients > 1)
        return [grouped.distance(features, grouped.metadata, patient).own for features, patient in scans]


def _augmented(images: Tensor) -> list[Tensor]:
    """Blurred, noisy, closer and turned: as supports, these show which differences do not make another kind."""
    side = images.shape[-1]
    noise = torch.randn(len(images), 1, side, side, generator=torch.Generator().manual_seed(0))
    inner = slice(side // 8, -side // 8)
    return [resized(images, side // 4), images + 0.2 * noise, images[..., inner, inner], images.mT]


def log_normal_threshold(distances: Sequence[float]) -> float:
    """Far out in the upper tail of a log-normal fit. Quantiles, so that one odd scan cannot widen it."""
    if len(distances) < 3:
        return _BLIND_THRESHOLD
    middle, upper = np.quantile(np.log(np.maximum(distances, 1e-6)), [0.5, 0.9])
    count = len(distances)
    scatter = (count * (upper - middle) / 1.28 + _USUAL_WEIGHT * _USUAL_SCATTER) / (count + _USUAL_WEIGHT)
    return max(math.exp(middle + _DEVIATIONS * scatter * math.sqrt(1 + 1 / count)), _LEAST_THRESHOLD)


def _agreed(answers: Sequence[bool]) -> bool | None:
    return answers[0] if len(set(answers)) == 1 else None
