"""Scoring an expert on whole held-out scans, as `predict` would segment them."""

import math
from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean

import numpy as np
from torch import Tensor

from graftseg.datasets import Case, Dataset
from graftseg.evaluation.pairs import NamedMap, Prediction, mask_pairs
from graftseg.metrics import dice
from graftseg.training.fitting import TrainingConfig
from graftseg.transforms.slice_cache import Entry

_MOST_CASES = 40
_BUDGET_SHARE = 0.03
_VOXEL_PASS_S = 5e-9


class Validation:
    """As many held-out cases as fit in a small share of the budget."""

    def __init__(self, dataset: Dataset, held_out: Mapping[Case, Entry], config: TrainingConfig) -> None:
        self.dataset, self.config, self.budget, self.held_out = dataset, config, config.budget, list(held_out.values())
        self._entries = dict(list(held_out.items())[:_MOST_CASES])

    def _cost_s(self, entry: Entry, seconds_per_px: float) -> float:
        """The network's time, and a generous figure for reading, drawing and scoring on the scan's own grid."""
        network_s = math.prod(entry.slicing.extent_px) * len(self.config.plan.inference.flips) * seconds_per_px
        passes = 4 * self.config.plan.preprocessing.channels + len(self.dataset.structures)
        return entry.slicing.count * (network_s + math.prod(entry.slicing.native_px) * passes * _VOXEL_PASS_S)

    def reserve_s(self, seconds_per_px: float) -> float:
        """The time to keep back from training, to score the cases afterwards."""
        costs = np.cumsum([0, *(self._cost_s(entry, seconds_per_px) for entry in self._entries.values())])
        return float(costs[costs <= self.budget.share_s(_BUDGET_SHARE)].max())

    def run(self, weights: Mapping[str, Tensor], seconds_per_px: float) -> tuple[int, dict[str, float]]:
        """The number of cases scored, and each structure's mean Dice over those that hold it."""
        dataset, names, parents = self.dataset, self.config.names, self.config.parents
        # The costs are generous, so even a case that is dearer than the share gets its turn while there is time.
        until_s = self.budget.elapsed_s + min(self.budget.share_s(2 * _BUDGET_SHARE), self.budget.left_s)
        expert = self.config.loaded(weights)
        scores: dict[str, list[float]] = defaultdict(list)
        done = 0
        for case, entry in self._entries.items():
            if self.budget.elapsed_s + self._cost_s(entry, seconds_per_px) > until_s:
                break
            scan, labels = dataset.load(case)
            segmentation = expert.segment(scan)
            overlaps = {names.index(name) + 1: segmentation.mask(name, parents) for name in segmentation.layers}
            predicted_map = NamedMap(segmentation.indices, dict(enumerate(names, 1)), parents)
            prediction = Prediction.of(predicted_map, dataset.structures, names[: len(dataset.structures)], overlaps)
            for index, predicted, reference in mask_pairs(prediction, labels, dataset.structures):
                if reference.any():
                    scores[names[index]].append(dice(predicted, reference))
            done += 1
        return done, {name: round(fmean(scores[name]), 2) for name in names if name in scores}
