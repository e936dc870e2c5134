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
    """Labels as small `codes` (Z, Y, X). Row c of `table` (codes, structures) marks code c's structures.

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
        """Wrap a map in which structure i has the code i + 1, and the code after the last one marks unknown voxels."""
        return cls(codes, np.eye(len(annotated) + 2, len(annotated), -1, bool), tuple(annotated))

    @classmethod
    def unknown(cls, shape: Sequence[int], structures: int) -> EncodedLabels:
        """Return the labels of an unlabelled case, in which every voxel is unknown."""
        return cls.plain(np.full(shape, structures + 1, np.min_scalar_type(structures + 1)), [False] * structures)

    def with_structure(self, mask: NDArray[np.bool_] | None) -> EncodedLabels:
        """Add a structure, which may overlap the others. With no `mask`, it is not annotated in this case."""
        count = len(self.table) - 1
        if mask is None:
            return EncodedLabels(self.codes, np.pad(self.table, [(0, 0), (0, 1)]), (*self.annotated, False))
        # Each known code gets a copy, `count` higher, for the voxels inside the mask. The unknown code stays the last.
        codes = self.codes.astype(np.min_scalar_type(2 * count))
        codes[mask | (self.codes == count)] += count
        rows = np.vstack([self.table[:-1], self.table])
        is_inside = np.arange(len(rows)) // count == 1
        return EncodedLabels(codes, np.column_stack([rows, is_inside]), (*self.annotated, True))

    @property
    def groups(self) -> list[NDArray[np.intp]]:
        """The codes that belong to each structure."""
        return [np.flatnonzero(column) for column in self.table.T]
