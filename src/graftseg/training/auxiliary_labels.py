"""An organ as the guide to a structure nested in it, when the new labels hold only the inner one.

The family draws the organ on the new scans, and the new expert learns it from that, as a head that is never put
out. It can then look inside the organ as if both had been labelled, and needs no other expert to predict.
"""

import time
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from graftseg.config.budget import Budget
from graftseg.networks.cache import Library
from graftseg.routing.placement import Placement
from graftseg.routing.router import Match
from graftseg.scans import Scan
from graftseg.store.records import Expert, Structure
from graftseg.transforms.label_codes import Coded

_BUDGET_SHARE = 0.12


class Guides:
    """`verdicts` are the model's matches for some new scans: of the experts that have an organ, the nearest draws."""

    def __init__(
        self,
        placement: Placement,
        parents: Mapping[str, str],
        verdicts: Sequence[Sequence[Match]],
        library: Library,
        budget: Budget,
    ) -> None:
        self._library, self._left_s = library, budget.share_s(_BUDGET_SHARE)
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
        marks = {"overlaps": False, "is_guide": True}
        return tuple(structure.model_copy(update=marks) for _, structure in self._teachers.values())

    def add(self, scan: Scan, coded: Coded, is_wanted: bool) -> Coded:
        """The labels, with the guides after their own structures. Once the time for it is spent, those are unknown."""
        started, is_drawn = time.monotonic(), is_wanted and self._left_s > 0
        experts = {expert.name: expert for expert, _ in self._teachers.values() if is_drawn}
        drawings = {name: self._library.draw(scan, expert) for name, expert in experts.items()}
        for name, (expert, _) in self._teachers.items():
            coded = coded.with_structure(drawings[expert.name].mask(name, expert.parents) if is_drawn else None)
        self._left_s -= time.monotonic() - started
        return coded
