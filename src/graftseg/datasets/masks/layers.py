"""Read data sets with one binary mask or named segment per structure, as TotalSegmentator writes them.

Masks may overlap. So that none has to be read beforehand, every combination of up to `depth` structures has a value
from the start: structure i alone is i + 1, and then come the pairs, the triples and so on.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from graftseg.datasets.cases import Case, Labels
from graftseg.datasets.masks.reading import read_mask
from graftseg.datasets.masks.segmented import read_segments
from graftseg.datasets.structures import Structure
from graftseg.labels.maps import LabelMap
from graftseg.labels.names import name_key
from graftseg.labels.runs import distinct, recode
from graftseg.runtime.errors import DataError, collecting
from graftseg.scans import Scan, Source
from graftseg.scans.alignment import align_binary
from graftseg.scans.limits import MAX_STRUCTURES

MAX_COMBINATIONS = 4096
"""Overlaps of three or more structures get values only while the total stays within this limit. Pairs always do."""


@dataclass(frozen=True)
class Layers:
    """The label values of overlapping masks.

    `keys` are the structures' name keys. `combinations[v]` has the indices of the structures that value v stands for,
    and `values` is its inverse.
    """

    structures: tuple[Structure, ...]
    keys: tuple[str, ...]
    combinations: tuple[tuple[int, ...], ...]
    values: dict[tuple[int, ...], int]

    @classmethod
    def of(cls, cases: Sequence[Case]) -> Layers:
        names = {name_key(name): name for case in reversed(cases) for name in case.label_names}
        keys, count = tuple(sorted(names)), len(names)
        if count > MAX_STRUCTURES:
            raise DataError(
                f"{cases[0].labels[0].parent}: the masks have {count} different names, over the limit of "
                f"{MAX_STRUCTURES} structures. Name each mask after its structure alone."
            )
        totals = itertools.accumulate(math.comb(count, size) for size in range(1, count + 1))
        depth = max(2, sum(total <= MAX_COMBINATIONS for total in totals))
        combinations = tuple(c for size in range(depth + 1) for c in itertools.combinations(range(count), size))
        members: list[set[int]] = [set() for _ in keys]
        for value, indices in enumerate(combinations):
            for index in indices:
                members[index].add(value)
        structures = (Structure(names[key], i + 1, frozenset(members[i])) for i, key in enumerate(keys))
        return cls(tuple(structures), keys, combinations, {c: value for value, c in enumerate(combinations)})

    def read(self, case: Case, scan: Scan) -> Labels:
        """Read a case's masks. Voxels that lie in more structures than any value stands for are marked as ignored."""
        too_deep = len(self.combinations)
        values = np.zeros(scan.geometry.shape, np.min_scalar_type(too_deep))
        names: dict[Source, list[str]] = defaultdict(list)
        for path, name in zip(case.labels, case.label_names, strict=True):
            names[path].append(name)
        annotated: dict[int, Source] = {}
        problems: list[str] = []
        for path, own in names.items():
            with collecting(problems):
                for name, inside in read_segments(path, own, scan) or _binary_mask(path, own, case.frame, scan):
                    index = self.keys.index(name_key(name))
                    if annotated.setdefault(index, path) != path:
                        raise DataError(f"{path}: this case has another mask of {name!r}. Keep one of them.")
                    self._join(values, inside, index)
        if problems:
            raise DataError(problems)
        ignored = values == too_deep
        is_annotated = tuple(index in annotated for index in range(len(self.keys)))
        return Labels(values * ~ignored, ignored if ignored.any() else None, is_annotated)

    def _join(self, values: LabelMap, inside: NDArray[np.bool_], index: int) -> None:
        """Add the structure at `index` to the voxels `inside`."""
        if (voxels := np.flatnonzero(inside)).size:
            before = values.take(voxels)
            values.put(voxels, recode(before, {value: self._joined(value, index) for value in distinct(before)}))

    def _joined(self, value: int, index: int) -> int:
        too_deep = len(self.combinations)
        if value == too_deep:
            return too_deep
        return self.values.get(tuple(sorted({*self.combinations[value], index})), too_deep)


def _binary_mask(
    path: Source, names: Sequence[str], frame: int | None, scan: Scan
) -> Iterator[tuple[str, NDArray[np.bool_]]]:
    mask = read_mask(path, frame)
    if sum(code > 0 for code in mask.found) > 1:
        raise DataError(
            f"{path}: taken as the mask of {names[0]!r}, but it holds several labels. "
            "Make it binary or, if it is a label map, give it the name of its image."
        )
    inside = align_binary(mask.codes > 0, mask.grid, scan, path)
    return ((name, inside) for name in names)
