"""An organ as the guide to a structure nested in it, when the new labels hold only the inner one.

The family draws the organ on the new scans, and the new expert learns it from that, as a head that is never put
out. It can then look inside the organ as if both had been labelled, and needs no other expert to predict.
"""

from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from graftseg.config.budget import Allowance, Budget
from graftseg.datasets import Case
from graftseg.inference.segmenting import LoadedExpert
from graftseg.routing.router import Match
from graftseg.scans import Scan
from graftseg.store.records import Expert, Structure
from graftseg.training.hierarchy import HierarchyBuilder
from graftseg.transforms.label_codes import EncodedLabels

_BUDGET_SHARE = 0.12


class AuxiliaryLabels:
    """`verdicts` are the model's matches for some new scans: of the experts that have an organ, the nearest draws."""

    def __init__(
        self,
        hierarchy: HierarchyBuilder,
        parents: Mapping[str, str],
        verdicts: Sequence[Sequence[Match]],
        budget: Budget,
    ) -> None:
        self._hierarchy, self._allowance, placement = (
            hierarchy,
            Allowance(budget.share_s(_BUDGET_SHARE)),
            hierarchy.placement,
        )
        ratios = {each[0].expert.name: fmean(match.ratio for match in each) for each in zip(*verdicts, strict=True)}
        wanted = {parents.get(name) for name in placement.names} - set(placement.names)
        self._teachers: dict[str, tuple[Expert, Structure]] = {}
        for expert in sorted(placement.relatives, key=lambda expert: ratios[expert.name]):
            for structure in expert.structures:
                if structure.name in wanted and np.isfinite(ratios[expert.name]):
                    self._teachers.setdefault(structure.name, (expert, structure))
        self.parents = {name: parents[name] for name in placement.names if parents.get(name) in self._teachers}

    @property
    def structures(self) -> tuple[Structure, ...]:
        return tuple(structure.replace(overlaps=False, is_auxiliary=True) for _, structure in self._teachers.values())

    def add(self, case: Case, scan: Scan, labels: EncodedLabels, is_wanted: bool) -> EncodedLabels:
        """Append the auxiliary structures to a case's labels. Once the time for that is spent, they are unknown."""
        experts = {
            expert.name: expert for expert, _ in self._teachers.values() if is_wanted and self._allowance.left_s > 0
        }
        earlier, cache = self._hierarchy.predictions, self._hierarchy.cache
        with self._allowance.spending():
            found = {
                name: earlier.pop((case, name))
                if (case, name) in earlier
                else LoadedExpert.of(expert, cache).segment(scan)
                for name, expert in experts.items()
            }
            for name, (expert, _) in self._teachers.items():
                labels = labels.with_structure(found[expert.name].mask(name, expert.parents) if found else None)
        return labels
