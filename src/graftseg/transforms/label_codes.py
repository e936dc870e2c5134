"""A case's labels as small codes, each of which stands for a set of structures."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graftseg.datasets import Labels, Structure
from graftseg.labels.runs import distinct


@dataclass(frozen=True)
class EncodedLabels:
    """Labels as small `codes` (Z, Y, X). Row c of `table` (codes, structures) has what code c belongs to.

    Code 0 is background, and the last code marks unknown voxels. `annotated` is as in `Labels`.
    """

    codes: NDArray[np.unsignedinteger[Any]]
    table: NDArray[np.bool_]
    annotated: tuple[bool, ...]

    @classmethod
    def of(cls, labels: Labels, structures: Sequence[Structure]) -> EncodedLabels:
        values = sorted({0, *distinct(labels.values)})
        lookup = np.zeros(values[-1] + 1, np.min_scalar_type(len(values)))
        lookup[values] = np.arange(len(values))
        codes = lookup[labels.values]
        if labels.ignored is not None:
            codes[labels.ignored] = len(values)
        table = np.array([[value in s.members for s in structures] for value in (*values, -1)])
        return cls(codes, table, labels.annotated)

    @classmethod
    def plain(cls, codes: NDArray[np.unsignedinteger[Any]], annotated: Sequence[bool]) -> EncodedLabels:
        """From a map of 0, 1 + each structure's index, and then the code for the unknown."""
        return cls(codes, np.eye(len(annotated) + 2, len(annotated), -1, bool), tuple(annotated))

    @classmethod
    def unknown(cls, shape: Sequence[int], structures: int) -> EncodedLabels:
        return cls.plain(np.full(shape, structures + 1, np.min_scalar_type(structures + 1)), [False] * structures)

    def with_structure(self, mask: NDArray[np.bool_] | None) -> EncodedLabels:
        """With one more structure, which may overlap the others. None: it was not drawn in this case."""
        count = len(self.table) - 1
        if mask is None:
            return EncodedLabels(
                self.codes, np.column_stack([self.table, np.zeros(count + 1, bool)]), (*self.annotated, False)
            )
        codes = self.codes.astype(np.min_scalar_type(2 * count))
        codes[mask | (self.codes == count)] += count
        rows = np.vstack([self.table[:-1], self.table])
        return EncodedLabels(
            codes, np.column_stack([rows, np.arange(len(rows)) // count == 1]), (*self.annotated, True)
        )

    @property
    def groups(self) -> list[NDArray[np.intp]]:
        """Each structure's codes."""
        return [np.flatnonzero(column) for column in self.table.T]
