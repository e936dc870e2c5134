"""The mean teacher: a moving average of the student's weights, which pseudo-labels the target's scans in turn."""

from dataclasses import replace

import numpy as np

from graftseg.config.budget import Allowance
from graftseg.networks.segmenter import Segmenter
from graftseg.training.averaging import WeightAverage
from graftseg.training.fitting import TrainingConfig
from graftseg.training.pseudo_labels.filtering import filter_pseudo_labels
from graftseg.training.pseudo_labels.predictions import CachedScanPredictor
from graftseg.transforms.domain_sampling import Domain
from graftseg.transforms.slice_cache import Entry


class Teacher:
    """It writes its pseudo-labels into the target's slice cache. The caller updates its `average`."""

    def __init__(self, target: Domain, predictor: CachedScanPredictor, config: TrainingConfig) -> None:
        settings = config.recipe.adaptation
        assert settings and config.plan.self_training
        self.plan, self.average = config.plan.self_training, WeightAverage(settings.teacher.averaging_rate)
        self._target, self._predictor, self._settings, self._config = target, predictor, settings.teacher, config
        self._priors = [head.prior if settings.anatomy else None for head in config.heads]
        self._labelled: dict[int, tuple[Entry, dict[int, float]]] = {}  # each scan's entry, and its structures' scores
        self._organ_slices: dict[int, range] = {}
        self._allowed_px, self._count = 0.0, 0

    def label_first(self) -> None:
        """Label enough scans to start training on."""
        network, settings, slices = self._config.frozen(self.average.weights), self._settings, 0
        time = Allowance(self._config.budget.left_s * settings.first_time_share)
        for entry in self._target.entries:
            with time.spending():
                self._label_next(network)
            slices += entry.slicing.count
            if self._count >= settings.first_cases and (slices >= settings.first_slices or time.left_s < 0):
                break
        self._allowed_px = 0

    def label_more(self, pixels: float, done: float) -> None:
        """Label the scans that have waited longest, up to about this many `pixels`. The next round repays any excess.

        The relabellings of a scan are spread over self-training, of which the share `done` has passed.
        """
        self._allowed_px += pixels
        scans = len(self._target.entries)
        due = int(scans * (1 + self._settings.relabellings * done)) - self._count
        if due > 0 and self._allowed_px > 0:
            network = self._config.frozen(self.average.weights)
            for _ in range(min(due, scans)):
                if self._allowed_px > 0:
                    self._label_next(network)
        self._allowed_px = min(self._allowed_px, 0)

    def trusted(self, share: float) -> Domain:
        """Return the labelled scans. In each, a structure is unknown unless its score is among the best `share`."""
        scores, floor = [own for _, own in self._labelled.values()], self._settings.least_score
        least_scores = {
            index: max(np.quantile([own[index] for own in scores if index in own], 1 - share), floor)
            for index in set().union(*scores)
        }
        entries = []
        for entry, own in self._labelled.values():
            rejected = tuple(index for index, score in own.items() if score < least_scores[index])
            foreground = {index: voxels for index, voxels in entry.foreground.items() if index not in rejected}
            entries.append(replace(entry, rejected=rejected, foreground=foreground))
        return replace(self._target, entries=entries)

    def _label_next(self, network: Segmenter) -> None:
        number, predictor, cache = self._count % len(self._target.entries), self._predictor, self._target.cache
        entry = self._target.entries[number]
        whole = range(entry.slicing.count)
        slices, indices = cache.slices(entry), self._organ_slices.pop(number, whole)
        prediction = predictor.predict(network, entry, slices, indices)
        labels = filter_pseudo_labels(
            prediction, entry, slices, predictor.outermost, self._priors, self.plan.keeps_dim_rim, predictor.settings
        )
        entry = cache.relabel(entry, labels.encoded, labels.false_positives)
        self._labelled[number] = entry, labels.scores
        self._allowed_px -= predictor.pixels(entry, indices)
        self._count += 1
        # Once all organs are found, every second pass stays near them. The whole passes find the false positives.
        has_only_organs = all((prior := self._priors[index]) and prior.is_single for index in predictor.outermost)
        if indices == whole and has_only_organs and entry.foreground and all(entry.annotated):
            found = np.concatenate([voxels[:, 0] for voxels in entry.foreground.values()]).astype(int)
            margin_mm = self._settings.margin_px * (predictor.plan.preprocessing.pixel_mm or 0)
            margin = round(margin_mm / entry.slicing.gap_mm)
            self._organ_slices[number] = whole[max(found.min() - margin, 0) : found.max() + margin + 1]
