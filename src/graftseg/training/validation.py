"""Scoring an expert on whole held-out scans, as `predict` would segment them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from torch import Tensor

from graftseg.config.budget import Allowance
from graftseg.datasets import Case, Dataset
from graftseg.evaluation.pairs import NamedMap, Prediction, mask_pairs
from graftseg.inference.segmenting import LoadedExpert
from graftseg.metrics import dice
from graftseg.training.fitting import TrainingConfig
from graftseg.training.objectives.supervised import SupervisedObjective
from graftseg.training.state import Scores
from graftseg.transforms.slice_cache import Entry

_VOXEL_PASS_S = 5e-9  # a generous estimate of the time for one array operation on one voxel


@dataclass(frozen=True)
class Validation:
    """Scores as many of the `held_out` cases as fit in a small share of the budget."""

    dataset: Dataset
    held_out: Mapping[Case, Entry]
    config: TrainingConfig

    def reserve_s(self, objective: SupervisedObjective) -> float:
        """Return the time to keep back from training, to score the cases afterwards."""
        totals_s = np.cumsum([0, *self._costs_s(objective).values()])
        return float(totals_s[totals_s <= self._share_s].max())

    def score(self, weights: Mapping[str, Tensor], step: int, objective: SupervisedObjective) -> Scores:
        """Return each structure's mean Dice, over the scored cases that hold it."""
        if not objective.seconds_per_px:  # a run that has just resumed has not timed its network yet
            objective.validate()
        # The costs are overestimates, so a case that exceeds the share is still scored while there is time.
        allowance, cases = Allowance(min(2 * self._share_s, self.config.budget.left_s)), []
        with allowance.spending():
            expert = self.config.loaded(weights)
        for case, cost_s in self._costs_s(objective).items():
            if cost_s > allowance.left_s:
                break
            with allowance.spending():
                cases.append(self._dice(expert, case))
        found = {name: [case[name] for case in cases if name in case] for name in self.config.names}
        return Scores(step=step, cases=len(cases), dice={name: round(fmean(d), 2) for name, d in found.items() if d})

    def _dice(self, expert: LoadedExpert, case: Case) -> dict[str, float]:
        structures, names, parents = self.dataset.structures, self.config.names, self.config.parents
        scan, labels = self.dataset.load(case)
        segmentation = expert.segment(scan)
        overlaps = {names.index(name) + 1: segmentation.mask(name, parents) for name in segmentation.layers}
        predicted_map = NamedMap(segmentation.indices, dict(enumerate(names, 1)), parents)
        prediction = Prediction.of(predicted_map, structures, names[: len(structures)], overlaps)
        pairs = mask_pairs(prediction, labels, structures)
        return {names[index]: dice(predicted, reference) for index, predicted, reference in pairs if reference.any()}

    @property
    def _share_s(self) -> float:
        return self.config.budget.share_s(self.config.recipe.training.validation_share)

    def _costs_s(self, objective: SupervisedObjective) -> dict[Case, float]:
        """Estimate each case's time: the network's, and that of reading, postprocessing and scoring on its own grid."""
        plan, costs_s = self.config.plan, {}
        input_px_s = len(plan.inference.flips) * objective.seconds_per_px
        native_px_s = (4 * plan.preprocessing.channels + len(self.dataset.structures)) * _VOXEL_PASS_S
        for case in list(self.held_out)[: self.config.recipe.training.validation_cases]:
            slicing = self.held_out[case].slicing
            slice_s = math.prod(slicing.extent_px) * input_px_s + math.prod(slicing.native_px) * native_px_s
            costs_s[case] = slicing.count * slice_s
        return costs_s
