"""The nesting that a new expert adds to its family."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from statistics import fmean, median

import numpy as np
from numpy.typing import NDArray

from graftseg.config.budget import Allowance, Budget
from graftseg.inference.segmenting import LoadedExpert
from graftseg.labels.boxes import box_around
from graftseg.labels.components import connected_components
from graftseg.labels.hierarchy import INSIDE, OUTER_SIZE, ancestors
from graftseg.metrics import dice
from graftseg.networks.cache import ModelCache
from graftseg.planning.cavities import Position, lies_as_a_cavity
from graftseg.planning.fingerprint import Fingerprint
from graftseg.planning.shapes import Measured, annotated_shapes, enclosing, is_expected, main_corners
from graftseg.postprocessing.segmentation import Segmentation
from graftseg.routing.placement import Placement
from graftseg.scans import Scan
from graftseg.store.records import family_parents
from graftseg.training.cases import Cases
from graftseg.transforms.label_codes import EncodedLabels
from graftseg.transforms.preprocessing import incompatibility

# How many cases are compared: for any new structure, for one that lies in an old one, and for one in several.
_CASES, _CASES_IF_INSIDE, _CASES_IF_SPREAD = 3, 8, 40
_BUDGET_SHARE = 0.1
_OFTEN_INSIDE = 0.25
_HOSTED = 0.75
_ALIKE_DICE = 70
_CAVITY_WIDTH = 0.2  # less than in one label map, since labels of the wall alone need not have left a hole
_FILLS_A_HOLE = 0.25


class HierarchyBuilder:
    """Compares new labels with what the family predicts on the same scans, for a share of the budget."""

    def __init__(self, placement: Placement, cache: ModelCache, budget: Budget) -> None:
        self.placement, self.cache, self._allowance = placement, cache, Allowance(budget.share_s(_BUDGET_SHARE))
        self.predictions: dict[tuple[Hashable, str], Segmentation] = {}  # a few, which auxiliary labels can reuse
        new = [name for name in placement.names if name not in placement.known and placement.relatives]
        self._compared: dict[str, set[Hashable]] = {name: set() for name in new}
        self._inside: dict[tuple[str, str], list[float]] = defaultdict(list)
        self._alike: dict[tuple[str, str], list[float]] = defaultdict(list)
        self._in_a_hole: dict[tuple[str, str], list[Position]] = defaultdict(list)
        old = (structure for expert in placement.relatives for structure in expert.structures)
        self._often_absent = {
            structure.name for structure in old if structure.prior and not structure.prior.is_expected
        }

    def compare_typical_cases(self, cases: Cases, prints: Sequence[Fingerprint]) -> None:
        """Compare typical cases of each new structure with the family's predictions, before the rest are read."""
        for index, name in enumerate(self.placement.names):
            if name in self._compared and not is_expected(annotated_shapes(prints, index)):
                self._often_absent.add(name)
            sizes = {each.case: shape.voxels for each in prints if (shape := each.shapes[index])}
            # A speck may be missed by chance, and an organ's outline is lost around a giant.
            for case in sorted(sizes, key=lambda case: abs(math.log(sizes[case] / median(sizes.values())))):
                if self._wants(name, case):
                    cases.read([case], self.add)

    @property
    def wants_more(self) -> bool:
        return any(self._wants(name, None) for name in self._compared)

    def _wants(self, name: str, case: Hashable) -> bool:
        seen = self._compared.get(name)
        if seen is None or case in seen or (seen and self._allowance.left_s <= 0):
            return False
        return len(seen) < (_CASES, _CASES_IF_INSIDE, _CASES_IF_SPREAD)[min(len(self._holders(name)), 2)]

    def _holders(self, name: str) -> dict[str, float]:
        """The outermost old structures that hold much of a new one, in some case or on average, and the mean shares."""
        found = {
            outer: fmean(shares)
            for (inner, outer), shares in self._inside.items()
            if inner == name and (max(shares) >= INSIDE or fmean(shares) >= _OFTEN_INSIDE)
        }
        settled = family_parents(self.placement.relatives)
        return {outer: share for outer, share in found.items() if found.keys().isdisjoint(ancestors(outer, settled))}

    def _is_cavity(self, inner: str, outer: str) -> bool:
        """Whether `inner` is regular anatomy, for which `outer` mostly leaves a hole."""
        positions = self._in_a_hole[inner, outer]
        is_left_out = 2 * len(positions) > sum(share > 0 for share in self._inside[inner, outer])
        return is_left_out and inner not in self._often_absent and lies_as_a_cavity(positions, _CAVITY_WIDTH)

    def hosts(self) -> dict[str, tuple[str, ...]]:
        """The new structures that lie now in one old structure and now in another, as nodules do in two lungs."""
        holders = {
            name: {outer: share for outer, share in self._holders(name).items() if not self._is_cavity(name, outer)}
            for name in self._compared
        }
        return {
            name: tuple(found) for name, found in holders.items() if len(found) > 1 and sum(found.values()) >= _HOSTED
        }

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
                predicted = LoadedExpert.of(expert, self.cache).segment(scan)
                for index, old_name in old:
                    self._compare(old_name, predicted.indices == index, masks)
            if len(self.predictions) < _CASES_IF_INSIDE:
                self.predictions[case, expert.name] = predicted
        for name in masks:
            self._compared[name].add(case)

    def _compare(self, old_name: str, old: NDArray[np.bool_], new: Mapping[str, NDArray[np.bool_]]) -> None:
        for name, mask in new.items() if old.any() else ():
            box = box_around(mask | old)
            self._measure((name, old_name), mask[box], old[box])
            self._measure((old_name, name), old[box], mask[box])
            self._alike[name, old_name].append(dice(mask[box], old[box]))

    def _measure(self, pair: tuple[str, str], inner: NDArray[np.bool_], outer: NDArray[np.bool_]) -> None:
        share = share_inside(inner, outer)
        self._inside[pair].append(share)
        if share and 2 * outer[inner].mean() < share:
            self._in_a_hole[pair].append(
                Position.of(*(main_corners(*connected_components(mask)) for mask in (inner, outer)))
            )

    def notes(self, parents: Mapping[str, str]) -> list[str]:
        around = {inner: (outer,) for inner, outer in parents.items()} | self.hosts()
        return [f"'{inner}' lies in {' or '.join(map(repr, outers))}." for inner, outers in around.items()] + [
            f"'{new}' covers much the same voxels as '{old}', which will keep them. If they are one structure, "
            f"name it '{old}' with --label, and add --replaces."
            for (new, old), scores in self._alike.items()
            if fmean(scores) >= _ALIKE_DICE
        ]

    def parents(self, cases: Sequence[Measured], guided: Mapping[str, str]) -> dict[str, str]:
        """The nesting of the new expert's structures. What the family has settled is kept, as is `guided`."""
        names, known = self.placement.names, self.placement.known
        places = [enclosing([case.shapes[: len(names)] for case in cases], index) for index in range(len(names))]
        found = [(name, names[place]) for name, place in zip(names, places, strict=True) if place is not None]
        shares = {pair: fmean(values) for pair, values in self._inside.items() if not self._is_cavity(*pair)}
        parents, spread = family_parents(self.placement.relatives), self.hosts()
        # What lies in a tumour lies in its organ too. The innermost is the parent.
        inside = (pair for pair in shares if shares[pair] >= INSIDE and pair[0] not in spread)
        found += sorted(inside, key=lambda pair: (-len(ancestors(pair[1], parents)), -shares[pair]))
        for inner, outer in (*guided.items(), *found):
            is_new = inner not in known or outer not in known
            if is_new and inner not in parents and inner not in ancestors(outer, parents):
                parents[inner] = outer
        return {inner: outer for inner, outer in parents.items() if inner in names or outer in names}


def share_inside(inner: NDArray[np.bool_], outer: NDArray[np.bool_]) -> float:
    """The share of `inner` within `outer`. Both are (Z, Y, X).

    A hole in a slice of `outer` counts as inside if `inner` fills much of it. What lies in a wide cavity does not lie
    in the wall around that.
    """
    from scipy import ndimage

    box = box_around(outer)
    if box is None or not inner[box].any() or outer.sum() < OUTER_SIZE * inner.sum():
        return 0.0
    in_plane = np.pad(ndimage.generate_binary_structure(2, 1)[None], [(1, 1), (0, 0), (0, 0)])
    holes, count = ndimage.label(ndimage.binary_fill_holes(outer[box], in_plane) & ~outer[box], in_plane)
    sizes, filled = (np.bincount(holes[where], minlength=count + 1)[1:] for where in (holes > 0, inner[box]))
    return float((outer[inner].sum() + filled[filled >= _FILLS_A_HOLE * sizes].sum()) / inner.sum())
