"""The teacher: an average of the student's recent weights, which labels the target's scans in turn."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from graftseg.networks.segmenter import Segmenter
from graftseg.store.priors import Prior
from graftseg.training.averaging import WeightAverage
from graftseg.training.fitting import TrainingConfig
from graftseg.training.pseudo_labels.filtering import filter_pseudo_labels
from graftseg.training.pseudo_labels.predictions import CachedScanPredictor
from graftseg.transforms.domain_sampling import Domain
from graftseg.transforms.slice_cache import Entry

_FOLLOWING = 0.2
_FIRST_SLICES, _FIRST_SHARE, _LEAST_CASES = 1600, 0.14, 5
_RELABELLINGS = 4  # each can drift a little further from what the source taught
_MARGIN_PX = 20
_LEAST_MERIT = 0.25


class Teacher:
    """`priors` are what its labels are held to."""

    def __init__(
        self, target: Domain, proposer: CachedScanPredictor, priors: Sequence[Prior | None], config: TrainingConfig
    ) -> None:
        self._target, self._proposer, self._priors = target, proposer, priors
        assert config.plan.self_training
        self._config, self._budget, self.plan = config, config.budget, config.plan.self_training
        self._average = WeightAverage(_FOLLOWING)
        self._waiting = deque(range(len(target.entries)))
        self._labelled: dict[int, tuple[Entry, dict[int, float]]] = {}
        self._runs: dict[int, range] = {}
        self._owed_px, self._looks = 0.0, 0

    def follow(self, student: Segmenter) -> None:
        self._average.update(student.own_weights())

    def begin(self) -> None:
        """Label enough scans to start on."""
        network, slices = self._config.frozen(self._average.weights), 0
        until_s = self._budget.elapsed_s + self._budget.left_s * _FIRST_SHARE
        for count in range(1, len(self._waiting) + 1):
            slices += self._label(network).slicing.count
            if count >= _LEAST_CASES and (slices >= _FIRST_SLICES or self._budget.elapsed_s > until_s):
                break
        self._owed_px = 0

    def go_on(self, pixels: float, done: float) -> None:
        """Label the scans that have waited longest, for this much work, or save it up for the next.

        No scan is labelled more than a few times, spread over the teaching of which `done` is the share behind us.
        """
        self._owed_px += pixels
        due = int(len(self._waiting) * (1 + _RELABELLINGS * done)) - self._looks
        network = self._config.frozen(self._average.weights) if self._owed_px > 0 and due > 0 else None
        for _ in range(min(due, len(self._waiting))):
            if network and self._owed_px > 0:
                self._label(network)
        self._owed_px = min(self._owed_px, 0)

    def _label(self, network: Segmenter) -> Entry:
        number, proposer = self._waiting[0], self._proposer
        self._waiting.rotate(-1)
        self._looks += 1
        entry, cache = self._target.entries[number], self._target.cache
        slices, run = cache.slices(entry), self._runs.pop(number, range(entry.slicing.count))
        proposal = proposer.propose(network, entry, slices, run)
        pseudo_labels = filter_pseudo_labels(
            proposal, entry, slices, proposer.outermost, self._priors, self.plan.keeps_dim_rim
        )
        labelled = cache.relabel(entry, pseudo_labels.encoded, pseudo_labels.false_positives)
        self._labelled[number] = labelled, pseudo_labels.merit
        self._owed_px -= proposer.pixels(entry, run)
        # Once all organs are found, every other look stays near them. The whole ones find the strays.
        organs = [self._priors[index] for index in proposer.outermost]
        if (
            len(run) == entry.slicing.count
            and labelled.foreground
            and all(labelled.annotated)
            and all(p and p.is_single for p in organs)
        ):
            held = np.concatenate([places[:, 0] for places in labelled.foreground.values()]).astype(int)
            margin = round(_MARGIN_PX * (proposer.plan.preprocessing.pixel_mm or 0) / entry.slicing.gap_mm)
            self._runs[number] = range(max(held.min() - margin, 0), min(held.max() + margin + 1, entry.slicing.count))
        return labelled

    def trusted(self, share: float) -> Domain:
        """The labelled scans, in which each structure is doubted unless it is among that best share of its kind."""
        merits = [merit for _, merit in self._labelled.values()]
        bars = {
            index: max(np.quantile([merit[index] for merit in merits if index in merit], 1 - share), _LEAST_MERIT)
            for index in set().union(*merits)
        }
        entries = []
        for entry, merit in self._labelled.values():
            doubted = tuple(index for index, own in merit.items() if own < bars[index])
            places = {index: at for index, at in entry.foreground.items() if index not in doubted}
            entries.append(replace(entry, doubted=doubted, foreground=places))
        return replace(self._target, entries=entries)
