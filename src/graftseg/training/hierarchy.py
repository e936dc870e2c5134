"""Finding the label hierarchy: how a new expert's structures nest in each other, and in those of its family."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from statistics import fmean, median

import numpy as np

from graftseg.config.budget import Allowance
from graftseg.inference.segmenting import LoadedExpert
from graftseg.labels.boxes import box_around
from graftseg.labels.components import connected_components
from graftseg.labels.hierarchy import INSIDE, OUTER_SIZE, ancestors
from graftseg.labels.maps import Mask
from graftseg.metrics import dice
from graftseg.planning.cavities import Position, is_cavity
from graftseg.planning.fingerprint import Fingerprint
from graftseg.planning.nesting import enclosing
from graftseg.planning.shapes import Measured, annotated_shapes, is_expected, main_corners
from graftseg.postprocessing.segmentation import Segmentation
from graftseg.routing.placement import Placement
from graftseg.scans import Scan
from graftseg.store.records import Expert, family_parents
from graftseg.training.cases import Cases
from graftseg.training.job import Job
from graftseg.transforms.label_codes import EncodedLabels
from graftseg.transforms.preprocessing import incompatibility

_KEPT_PREDICTIONS = 8  # in memory, for auxiliary labels to reuse


class HierarchyBuilder:
    """Compares the new labels with the family's predictions for the same scans, for a share of the budget."""

    def __init__(self, job: Job, placement: Placement) -> None:
        self.placement, self._cache, self._rules = placement, job.cache, job.recipe.planning.nesting
        self._allowance = Allowance(job.budget.share_s(self._rules.comparison_share))
        self._predictions: dict[tuple[Hashable, str], Segmentation] = {}
        new = [name for name in placement.names if name not in placement.known and placement.relatives]
        self._compared_cases: dict[str, set[Hashable]] = {name: set() for name in new}
        # These three have a list for each pair of an inner and an outer structure, with an entry for each case.
        self._shares_inside: dict[tuple[str, str], list[float]] = defaultdict(list)
        self._dice: dict[tuple[str, str], list[float]] = defaultdict(list)
        self._positions_in_hole: dict[tuple[str, str], list[Position]] = defaultdict(list)
        old = (structure for expert in placement.relatives for structure in expert.structures)
        self._often_absent = {each.name for each in old if each.prior and not each.prior.is_expected}

    def compare_typical_cases(self, cases: Cases, fingerprints: Sequence[Fingerprint]) -> None:
        """Compare typical cases of each new structure with the family's predictions, before the rest are read."""
        for index, name in enumerate(self.placement.names):
            if name in self._compared_cases and not is_expected(annotated_shapes(fingerprints, index)):
                self._often_absent.add(name)
            sizes = {each.case: shape.voxels for each in fingerprints if (shape := each.shapes[index])}
            # A tiny lesion may lie where the prediction errs, and a huge one hides the outline of its organ.
            for case in sorted(sizes, key=lambda case: abs(math.log(sizes[case] / median(sizes.values())))):
                if self._wants(name, case):
                    cases.read([case], self.add)

    @property
    def wants_more(self) -> bool:
        """Whether any new structure has yet to be compared in enough cases."""
        return any(self._wants(name, None) for name in self._compared_cases)

    def add(self, case: Hashable, scan: Scan, labels: EncodedLabels | None) -> None:
        """Compare one case's labels with the family's predictions, if more cases are wanted."""
        assert labels
        columns = zip(self.placement.names, labels.table.T, strict=True)
        masks = {name: column[labels.codes] for name, column in columns if column.any() and self._wants(name, case)}
        for expert in self.placement.relatives if masks else ():
            old = [(i, s.name) for i, s in enumerate(expert.structures, 1) if s.name not in self.placement.names]
            if not old or incompatibility(scan, expert.plan.preprocessing):
                continue
            with self._allowance.spending():
                predicted = LoadedExpert.of(expert, self._cache).segment(scan)
                for index, old_name in old:
                    self._compare(old_name, predicted.indices == index, masks)
            if len(self._predictions) < _KEPT_PREDICTIONS:
                self._predictions[case, expert.name] = predicted
        for name in masks:
            self._compared_cases[name].add(case)

    def prediction(self, expert: Expert, case: Hashable, scan: Scan) -> Segmentation:
        """Return an earlier expert's segmentation of a case. One that was kept from a comparison is used up."""
        return self._predictions.pop((case, expert.name), None) or LoadedExpert.of(expert, self._cache).segment(scan)

    def parents(self, cases: Sequence[Measured], fixed: Mapping[str, str]) -> dict[str, str]:
        """Map each nested structure to the one that it lies in. The family's own nesting is kept, as is `fixed`."""
        names, known = self.placement.names, self.placement.known
        shapes = [case.shapes[: len(names)] for case in cases]
        outers = {name: enclosing(shapes, index, self._rules) for index, name in enumerate(names)}
        found = [(name, names[outer]) for name, outer in outers.items() if outer is not None]
        shares = {pair: fmean(values) for pair, values in self._shares_inside.items() if not self._is_cavity(*pair)}
        parents, hosted = family_parents(self.placement.relatives), self.hosts()
        # What lies in a tumour lies in its organ too. The innermost structure is the parent.
        inside = (pair for pair in shares if shares[pair] >= INSIDE and pair[0] not in hosted)
        found += sorted(inside, key=lambda pair: (-len(ancestors(pair[1], parents)), -shares[pair]))
        for inner, outer in (*fixed.items(), *found):
            is_new = inner not in known or outer not in known
            if is_new and inner not in parents and inner not in ancestors(outer, parents):
                parents[inner] = outer
        return {inner: outer for inner, outer in parents.items() if inner in names or outer in names}

    def hosts(self) -> dict[str, tuple[str, ...]]:
        """Return the hosts of each new structure that can lie in several old ones, as nodules do in two lungs."""
        hosts = {}
        for name in self._compared_cases:
            shares = {outer: share for outer, share in self._around(name).items() if not self._is_cavity(name, outer)}
            if len(shares) > 1 and sum(shares.values()) >= self._rules.hosted_share:
                hosts[name] = tuple(shares)
        return hosts

    def notes(self, parents: Mapping[str, str]) -> list[str]:
        """Return the messages that tell the user what lies in what, and which structures may be duplicates."""
        around = {inner: (outer,) for inner, outer in parents.items()} | self.hosts()
        return [f"'{inner}' lies in {' or '.join(map(repr, outers))}." for inner, outers in around.items()] + [
            f"'{new}' covers much the same voxels as '{old}', which will keep them. If they are one structure, "
            f"name it '{old}' with --label, and add --replaces."
            for (new, old), scores in self._dice.items()
            if fmean(scores) >= self._rules.duplicate_dice
        ]

    def _wants(self, name: str, case: Hashable) -> bool:
        seen = self._compared_cases.get(name)
        if seen is None or case in seen or (seen and self._allowance.left_s <= 0):
            return False
        return len(seen) < self._rules.compared_cases[min(len(self._around(name)), 2)]

    def _around(self, name: str) -> dict[str, float]:
        """Return the outermost old structures that hold much of a new one, each with its mean share of that."""
        found = {
            outer: fmean(shares)
            for (inner, outer), shares in self._shares_inside.items()
            if inner == name and (max(shares) >= INSIDE or fmean(shares) >= self._rules.host_share)
        }
        parents = family_parents(self.placement.relatives)
        return {outer: share for outer, share in found.items() if found.keys().isdisjoint(ancestors(outer, parents))}

    def _is_cavity(self, inner: str, outer: str) -> bool:
        positions, rules = self._positions_in_hole[inner, outer], self._rules
        cases = sum(share > 0 for share in self._shares_inside[inner, outer])
        return inner not in self._often_absent and is_cavity(positions, cases, rules.predicted_cavity_width, rules)

    def _compare(self, old_name: str, old: Mask, new: Mapping[str, Mask]) -> None:
        for name, mask in new.items() if old.any() else ():
            box = box_around(mask | old)
            self._measure((name, old_name), mask[box], old[box])
            self._measure((old_name, name), old[box], mask[box])
            self._dice[name, old_name].append(dice(mask[box], old[box]))

    def _measure(self, pair: tuple[str, str], inner: Mask, outer: Mask) -> None:
        share = share_inside(inner, outer, self._rules.hole_share)
        self._shares_inside[pair].append(share)
        if share and 2 * outer[inner].mean() < share:  # most of what is inside lies in a hole
            corners = (main_corners(*connected_components(mask)) for mask in (inner, outer))
            self._positions_in_hole[pair].append(Position.of(*corners))


def share_inside(inner: Mask, outer: Mask, hole_share: float) -> float:
    """Return the share of `inner` that lies within `outer`. Both are (Z, Y, X).

    A hole in a slice of `outer` counts as inside only if `inner` fills `hole_share` of it, so that a small structure
    in a wide cavity does not count as lying in the wall.
    """
    from scipy import ndimage

    box = box_around(outer)
    if box is None or not inner[box].any() or outer.sum() < OUTER_SIZE * inner.sum():
        return 0.0
    in_plane = np.pad(ndimage.generate_binary_structure(2, 1)[None], [(1, 1), (0, 0), (0, 0)])
    holes, count = ndimage.label(ndimage.binary_fill_holes(outer[box], in_plane) & ~outer[box], in_plane)
    sizes, filled = (np.bincount(holes[where], minlength=count + 1)[1:] for where in (holes > 0, inner[box]))
    return float((outer[inner].sum() + filled[filled >= hole_share * sizes].sum()) / inner.sum())
