"""The nesting that a new expert adds to its family."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from graftseg.inference.cleanup import boxes
from graftseg.inference.library import Library
from graftseg.inference.nesting import ancestors
from graftseg.inference.segmenting import segment
from graftseg.inference.slicing import misfit
from graftseg.metrics import dice
from graftseg.scans import Scan
from graftseg.store.records import family_parents
from graftseg.training.anatomy import OUTER_SIZE, Coded, Shape, enclosing
from graftseg.training.placement import Placement

_CASES_PER_STRUCTURE = 3
_INSIDE = 0.6
_ALIKE_DICE = 70


class Kinship:
    """Compares new labels with what the family predicts on the same scans."""

    def __init__(self, placement: Placement, library: Library) -> None:
        self.placement, self.library = placement, library
        self._compared = {name: 0 for name in placement.names if name not in placement.known}
        self._inside: dict[tuple[str, str], list[float]] = defaultdict(list)
        self._alike: dict[tuple[str, str], list[float]] = defaultdict(list)

    def add(self, scan: Scan, coded: Coded) -> None:
        new = {
            name: column
            for name, column in zip(self.placement.names, coded.table.T, strict=True)
            if column.any() and self._compared.get(name, _CASES_PER_STRUCTURE) < _CASES_PER_STRUCTURE
        }
        for expert in self.placement.relatives if new else ():
            old = [(i, s.name) for i, s in enumerate(expert.structures, 1) if s.name not in self.placement.names]
            if not old or misfit(scan, expert.plan.view):
                continue
            network, compute = self.library.network(expert), self.library.compute
            predicted = segment(scan, network, expert.plan.view, expert.structures, expert.parents, compute)
            for index, old_name in old:
                self._compare(old_name, predicted == index, {name: c[coded.codes] for name, c in new.items()})
        for name in new:
            self._compared[name] += 1

    def _compare(self, old_name: str, old: NDArray[np.bool_], new: Mapping[str, NDArray[np.bool_]]) -> None:
        for name, mask in new.items() if old.any() else ():
            self._inside[name, old_name].append(share_inside(mask, old))
            self._inside[old_name, name].append(share_inside(old, mask))
            self._alike[name, old_name].append(dice(mask, old))

    def notes(self) -> list[str]:
        return [
            f"'{new}' covers much the same voxels as '{old}', which will keep them. If they are one structure, "
            f"name it '{old}' with --label, and add --replaces."
            for (new, old), scores in self._alike.items()
            if fmean(scores) >= _ALIKE_DICE
        ]

    def parents(self, shapes: Sequence[Sequence[Shape | None]]) -> dict[str, str]:
        """The nesting of the new expert's structures. What the family has settled is kept, never changed."""
        names, known = self.placement.names, self.placement.known
        found = [(name, names[place]) for i, name in enumerate(names) if (place := enclosing(shapes, i)) is not None]
        shares = {pair: fmean(values) for pair, values in self._inside.items()}
        found += sorted((pair for pair in shares if shares[pair] >= _INSIDE), key=lambda pair: -shares[pair])
        parents = family_parents(self.placement.relatives)
        for inner, outer in found:
            is_new = inner not in known or outer not in known
            if is_new and inner not in parents and inner not in ancestors(outer, parents):
                parents[inner] = outer
        return {inner: outer for inner, outer in parents.items() if inner in names or outer in names}


def share_inside(inner: NDArray[np.bool_], outer: NDArray[np.bool_]) -> float:
    """The share of `inner` within `outer`, whose holes in each slice count as inside. Both are (Z, Y, X)."""
    from scipy import ndimage

    (box,) = boxes(outer.view(np.uint8), [np.array([1])])
    if box is None or not inner[box].any() or outer.sum() < OUTER_SIZE * inner.sum():
        return 0.0
    filled = ndimage.binary_fill_holes(outer[box], ndimage.generate_binary_structure(2, 1)[None])
    return float((filled & inner[box]).sum() / inner.sum())
