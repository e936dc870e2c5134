"""Scoring a finished expert on whole held-out scans, as `predict` would segment them."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from graftseg.datasets import Case, Dataset
from graftseg.devices import Compute
from graftseg.inference.comparing import NamedMap, Prediction, mask_pairs
from graftseg.inference.sweep.segmenting import segment
from graftseg.metrics import dice
from graftseg.networks.segmenter import Segmenter
from graftseg.store.plan import View
from graftseg.store.records import Structure
from graftseg.training.budget import Budget
from graftseg.training.crops.cache import Entry

_MOST_CASES = 40
_BUDGET_SHARE = 0.03
_STORING_S = 2.0
_VOXEL_PASS_S = 5e-9


class Validation:
    """As many held-out cases as fit in a small share of the budget."""

    def __init__(self, dataset: Dataset, held_out: Mapping[Case, Entry], view: View, budget: Budget) -> None:
        self.dataset, self.view, self.budget = dataset, view, budget
        self._entries = dict(list(held_out.items())[:_MOST_CASES])

    def _cost_s(self, entry: Entry, seconds_per_px: float) -> float:
        """The network's time, and a generous figure for reading, drawing and scoring on the scan's own grid."""
        network_s = math.prod(entry.slicing.extent_px) * len(self.view.flips) * seconds_per_px
        passes = 4 * self.view.channels + len(self.dataset.structures)
        return entry.slicing.count * (network_s + math.prod(entry.slicing.native_px) * passes * _VOXEL_PASS_S)

    def reserve_s(self, seconds_per_px: float) -> float:
        """The time to keep back from training, for this and for storing the expert."""
        costs = np.cumsum([0, *(self._cost_s(entry, seconds_per_px) for entry in self._entries.values())])
        return float(costs[costs <= self.budget.share_s(_BUDGET_SHARE)].max()) + _STORING_S

    def run(
        self,
        network: Segmenter,
        structures: Sequence[Structure],
        parents: Mapping[str, str],
        compute: Compute,
        seconds_per_px: float,
    ) -> tuple[int, dict[str, float]]:
        """The number of cases scored, and each structure's mean Dice over those that hold it.

        `structures` are the network's heads: the data's structures, then any guides.
        """
        dataset, names = self.dataset, [structure.name for structure in structures]
        scores: dict[str, list[float]] = defaultdict(list)
        done = 0
        for case, entry in self._entries.items():
            if self._cost_s(entry, seconds_per_px) > self.budget.left_s - _STORING_S * 0.75:
                break
            scan, labels = dataset.load(case)
            drawing = segment(scan, network, self.view, structures, parents, compute)
            overlaps = {names.index(name) + 1: drawing.mask(name, parents) for name in drawing.layers}
            predicted_map = NamedMap(drawing.indices, dict(enumerate(names, 1)), parents)
            prediction = Prediction.of(predicted_map, dataset.structures, names[: len(dataset.structures)], overlaps)
            for index, predicted, reference in mask_pairs(prediction, labels, dataset.structures):
                if reference.any():
                    scores[names[index]].append(dice(predicted, reference))
            done += 1
        return done, {name: round(fmean(scores[name]), 2) for name in names if name in scores}
