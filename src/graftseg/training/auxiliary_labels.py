"""Auxiliary labels: an organ that is learned along with a structure nested in it, although only that is labelled.

The family predicts the organ in the new scans, and the new expert learns it from those predictions, as a head that
is never output. The expert can then search inside the organ as if both had been labelled, and needs no other expert
at prediction.
"""

from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from graftseg.config.budget import Allowance
from graftseg.datasets import Case
from graftseg.routing.matching import Match
from graftseg.scans import Scan
from graftseg.store.records import Expert, Structure
from graftseg.training.hierarchy import HierarchyBuilder
from graftseg.transforms.label_codes import EncodedLabels


class AuxiliaryLabels:
    """Predicts the organs that `parents` puts around the new structures, for at most `seconds`.

    Of the experts that have an organ, the nearest one predicts it, by the router's `matches` for some new scans.
    """

    def __init__(
        self,
        hierarchy: HierarchyBuilder,
        parents: Mapping[str, str],
        matches: Sequence[Sequence[Match]],
        seconds: float,
    ) -> None:
        self._hierarchy, self._allowance, names = hierarchy, Allowance(seconds), hierarchy.placement.names
        ratios = {each[0].expert.name: fmean(match.ratio for match in each) for each in zip(*matches, strict=True)}
        wanted = {parents.get(name) for name in names} - set(names)
        self._experts: dict[str, Expert] = {}  # by the organ that each predicts
        self.structures: list[Structure] = []
        for expert in sorted(hierarchy.placement.relatives, key=lambda expert: ratios[expert.name]):
            for organ in expert.structures:
                if organ.name in wanted - self._experts.keys() and np.isfinite(ratios[expert.name]):
                    self._experts[organ.name] = expert
                    self.structures.append(organ.replace(overlaps=False, is_auxiliary=True))
        self.parents = {name: parents[name] for name in names if parents.get(name) in self._experts}

    def add(self, case: Case, scan: Scan, labels: EncodedLabels, is_wanted: bool) -> EncodedLabels:
        """Append the auxiliary structures to a case's labels. Once the time for that is spent, they are unknown."""
        experts = {each.name: each for each in self._experts.values() if is_wanted and self._allowance.left_s > 0}
        with self._allowance.spending():
            predicted = {name: self._hierarchy.prediction(expert, case, scan) for name, expert in experts.items()}
            for organ, expert in self._experts.items():
                labels = labels.with_structure(predicted[expert.name].mask(organ, expert.parents) if experts else None)
        return labels
