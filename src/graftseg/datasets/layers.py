"""Data sets with one binary mask per structure, as TotalSegmentator writes them.

Masks may overlap. So that none has to be read beforehand, every combination of up to `depth` structures
has a value from the start: structure i alone is i + 1, and then come the pairs, the triples and so on.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graftseg.datasets.cases import Case, Labels
from graftseg.datasets.masks import read_mask
from graftseg.datasets.structures import MAX_STRUCTURES, Structure, name_key
from graftseg.errors import DataError
from graftseg.scans import Scan, align

MAX_COMBINATIONS = 4096
"""Deeper overlaps get values while there are no more than this many. Pairs always do."""


@dataclass(frozen=True)
class Layers:
    """`keys` are the structures' name keys; `combinations[v]` are the places of those that value v holds."""

    structures: tuple[Structure, ...]
    keys: tuple[str, ...]
    combinations: tuple[tuple[int, ...], ...]
    values: dict[tuple[int, ...], int]

    @classmethod
    def of(cls, cases: Sequence[Case]) -> "Layers":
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
        for value, places in enumerate(combinations):
            for place in places:
                members[place].add(value)
        structures = (Structure(names[key], i + 1, frozenset(members[i])) for i, key in enumerate(keys))
        return cls(tuple(structures), keys, combinations, {c: value for value, c in enumerate(combinations)})

    def read(self, case: Case, scan: Scan) -> Labels:
        """Voxels in more structures than any value holds are marked as ignored."""
        too_deep = len(self.combinations)
        values = np.zeros(scan.geometry.shape, np.min_scalar_type(too_deep))
        drawn = [False] * len(self.keys)
        problems: list[str] = []
        for path, name in zip(case.labels, case.label_names, strict=True):
            place = self.keys.index(name_key(name))
            try:
                mask = read_mask(path, case.frame)
                if sum(code > 0 for code in mask.found) > 1:
                    raise DataError(
                        f"{path}: taken as the mask of {name!r}, but it holds several labels. "
                        "Make it binary or, if it is a label map, give it the name of its image."
                    )
                if drawn[place]:
                    raise DataError(f"{path}: this case has another mask of {name!r}. Keep one of them.")
                inside = align((mask.codes > 0).view(np.uint8), mask.grid, scan, path).view(np.bool_)
            except DataError as error:
                problems.extend(error.problems)
                continue
            drawn[place] = True
            before, where = np.unique(values[inside], return_inverse=True)
            after = [self._joined(value, place) for value in before.tolist()]
            values[inside] = np.array(after, values.dtype)[where]
        if problems:
            raise DataError(problems)
        ignored = values == too_deep
        return Labels(values * ~ignored, ignored if ignored.any() else None, tuple(drawn))

    def _joined(self, value: int, place: int) -> int:
        too_deep = len(self.combinations)
        if value == too_deep:
            return too_deep
        return self.values.get(tuple(sorted((*self.combinations[value], place))), too_deep)
