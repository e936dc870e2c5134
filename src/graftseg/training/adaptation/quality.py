"""Quality estimates: how well a network segments the target's scans, as far as can be told without labels."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from graftseg.config.adaptation import DEFAULT_QUALITY, QualitySettings
from graftseg.config.budget import Budget
from graftseg.metrics import dice
from graftseg.networks.contract import STRIDE, patch_coordinates
from graftseg.networks.segmenter import Segmenter
from graftseg.store.adaptation import QualityEstimates
from graftseg.store.records import Structure
from graftseg.training.adaptation.shapes import shape_fits
from graftseg.training.losses.prototypes import class_masks
from graftseg.training.objective import new_prototype_bank
from graftseg.training.pseudo_labels.candidates import Component, find_candidates, select_components
from graftseg.training.pseudo_labels.predictions import CachedScanPredictor, RawPrediction
from graftseg.transforms.augmentation import with_less_contrast
from graftseg.transforms.slice_cache import Entry, SliceCache

_STORING_S = 3.0  # about the time that storing an expert takes
_OVERHEAD = 1.4  # the time of an estimate over that of its forward passes
_MISSED = QualityEstimates(agreement=0, confidence=0, plausibility=0, prototype_similarity=None)


@dataclass(frozen=True)
class QualityReport:
    """`cases` has each scan's estimates, keyed by head. `prototypes` are the target's, as an expert stores them."""

    cases: list[dict[int, QualityEstimates]]
    prototypes: Tensor

    def estimates(self, heads: Sequence[Structure]) -> dict[str, QualityEstimates]:
        """Return each structure's mean estimates over the scans in which it was found.

        Finding it less often than the source had it lowers its plausibility. A structure that need not be there, and
        was never found, is left out unless all are.
        """
        means = {}
        for index, head in enumerate(heads):
            if found := [case[index].model_dump() for case in self.cases if index in case]:
                known = {key: [each[key] for each in found if each[key] is not None] for key in found[0]}
                if head.prior and head.prior.is_expected:
                    known["plausibility"] += [0] * int(head.prior.presence * len(self.cases) - len(found))
                mean = {key: round(fmean(values), 3) if values else None for key, values in known.items()}
                means[head.name] = QualityEstimates.model_validate(mean)
            elif head.prior.is_expected if head.prior else not any(other.prior for other in heads):
                means[head.name] = _MISSED
        return means or {head.name: _MISSED for head in heads}


class QualityEstimator:
    """It estimates quality on cached scans. `entries` are the first of those given, as many as the settings allow."""

    def __init__(
        self,
        cache: SliceCache,
        entries: Sequence[Entry],
        predictor: CachedScanPredictor,
        settings: QualitySettings = DEFAULT_QUALITY,
    ) -> None:
        self._cache, self._predictor, self._settings = cache, predictor, settings
        self._priors = [head.prior for head in predictor.heads]
        slices = np.cumsum([entry.slicing.count for entry in entries[: settings.most_cases]])
        self.entries = entries[: max(int((slices <= settings.most_slices).sum()), settings.least_cases)]

    def reserve_s(self, network: Segmenter, budget: Budget) -> float:
        """Return the time to keep back from training, for the estimates and for storing the expert."""
        predictor, settings, compute, tokens = self._predictor, self._settings, self._predictor.compute, 8
        planes = predictor.plan.preprocessing.planes
        images = torch.zeros(2, planes, tokens * STRIDE, tokens * STRIDE, device=compute.device)
        seconds = []
        for _ in range(2):  # the first pass is slow
            started = time.monotonic()
            with torch.no_grad(), compute.autocast():
                network.eval()(images, patch_coordinates(tokens, tokens).expand(2, -1, -1, -1).to(images)).cpu()
            seconds.append(time.monotonic() - started)
        pixels = np.cumsum([2 * predictor.pixels(entry, range(entry.slicing.count)) for entry in self.entries])
        costs_s = pixels * _OVERHEAD * min(seconds) / images[:, 0].numel()
        least_s = costs_s[: settings.least_cases][-1]
        return float(np.clip(budget.share_s(settings.time_share), least_s, costs_s[-1])) + _STORING_S

    def entries_in_time(self, budget: Budget, reserved_s: float) -> Iterator[Entry]:
        """Yield entries until one more, if it took as long as the last, would cut into the `reserved_s`."""
        for count, entry in enumerate(self.entries, 1):
            started_s = budget.elapsed_s
            yield entry
            spare_s = budget.left_s - reserved_s - _STORING_S * 0.75
            if count >= self._settings.least_cases and budget.elapsed_s - started_s > spare_s:
                return

    def estimate(
        self, network: Segmenter, entries: Iterable[Entry], source: Tensor | None, is_quick: bool = False
    ) -> QualityReport:
        """Estimate the network's quality on each of the `entries`. `source` are the prototypes to compare with.

        With `is_quick`, no perturbed copy of a scan is predicted, so the agreement is 1.
        """
        predictor = self._predictor
        latest = new_prototype_bank(network.spec).to(predictor.compute.device)
        class_sums: list[Tensor] = []

        def forward_and_record(images: Tensor, coordinates: Tensor) -> Tensor:
            logits, features = network.logits_and_features(images, coordinates)
            members = class_masks(logits.sigmoid())
            sums = (members @ features.flatten(2).float().mT).float()
            class_sums.append(sums.sum(0))
            latest.add(sums / members.sum(2, keepdim=True).clamp(min=1))
            return logits

        cases = []
        for entry in entries:
            slices, indices = self._cache.slices(entry), range(entry.slicing.count)
            class_sums.clear()
            prediction = predictor.predict(forward_and_record, entry, slices, indices)
            selected = again = self._select_components(prediction)
            if not is_quick:
                perturbed = with_less_contrast(slices, entry.darkest[:, None, None])
                again = self._select_components(predictor.predict(network, entry, perturbed, indices, more_tokens=1))
            similarities = _prototype_similarities(torch.stack(class_sums).sum(0).cpu(), source)
            order = *predictor.outermost, *predictor.nested
            masks = {index: selected[index].mask_in(prediction) for index in order if index in selected}
            fits = shape_fits(masks, slices, prediction.spacing, self._priors, self._settings)
            case = {}
            for index, component in selected.items():
                case[index] = QualityEstimates(
                    agreement=dice(masks[index], again[index].mask_in(prediction)) / 100 if index in again else 0,
                    confidence=component.probability,
                    plausibility=component.fit * fits[index] if self._priors[index] else None,
                    prototype_similarity=similarities.get(index),
                )
            cases.append(case)
        return QualityReport(cases, latest.entries.cpu())

    def _select_components(self, prediction: RawPrediction) -> dict[int, Component]:
        predictor, candidates = self._predictor, {}
        for index, prior in enumerate(self._priors):
            if index in predictor.outermost:
                mask = (prediction.outer == index + 1) & (prediction.probability > 0.5)
            else:
                mask = np.isin(prediction.inner, np.add(predictor.members[index], 1))
            candidates[index] = find_candidates(mask, prediction, prior, predictor.settings)
        return select_components(candidates, prediction, self._priors, predictor.settings)


def _prototype_similarities(target: Tensor, source: Tensor | None) -> dict[int, float]:
    """Return the cosine between each structure's two prototypes, each less the prototype of its background."""
    if source is None:
        return {}
    ours, theirs = (F.normalize(each, dim=1) for each in (target, source.sum(1).cpu()))
    cosines = F.cosine_similarity(ours[1:] - ours[0], theirs[1:] - theirs[0]).clamp(0, 1).tolist()
    return {index: cosine for index, cosine in enumerate(cosines) if theirs[index + 1].any()}
