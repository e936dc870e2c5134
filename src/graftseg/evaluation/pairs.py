"""Pairing each structure's predicted mask with its reference mask, however the model and the data nest them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from graftseg.datasets import Labels, Structure
from graftseg.labels.hierarchy import ancestors
from graftseg.labels.maps import LabelMap, Mask
from graftseg.labels.names import name_key
from graftseg.runtime.errors import DataError

if TYPE_CHECKING:
    from graftseg.inference.result import Result


@dataclass(frozen=True)
class NamedMap:
    """A predicted label map (Z, Y, X), with the name of each value and each structure's parent."""

    voxels: LabelMap
    labels: Mapping[int, str]
    parents: Mapping[str, str]

    @classmethod
    def of(cls, result: Result) -> NamedMap:
        """Return the result's label map, or raise DataError if its scan was refused."""
        if result.voxels is None:
            raise DataError(f"unrecognized. {result.message}")
        return cls(result.voxels, result.labels, result.parents)


@dataclass(frozen=True)
class Prediction:
    """A predicted label map, with the `values` in it that count as each of the data's structures.

    `overlaps` has the whole mask of each value whose structure was learned as overlapping another.
    `nested` has the indices of each inner and outer structure of the data that the model nests.
    """

    voxels: LabelMap
    values: Sequence[Collection[int]]
    overlaps: Mapping[int, Mask] = field(default_factory=dict)
    nested: Sequence[tuple[int, int]] = ()

    @classmethod
    def of(
        cls,
        predicted: NamedMap,
        structures: Sequence[Structure],
        names: Sequence[str],
        overlaps: Mapping[int, Mask] | None = None,
    ) -> Prediction:
        """Match a label map with the data's `structures`, which the model calls `names`.

        A predicted structure that the data does not label counts as the one around it: in a data set without tumour
        labels, a tumour is liver. One that the data does label counts towards every region that covers it.
        """
        indices = {name_key(name): index for index, name in enumerate(names)}

        def labelled(candidates: Sequence[str]) -> list[int]:
            return [indices[key] for key in map(name_key, candidates) if key in indices]

        parents = predicted.parents
        chains = {value: labelled([name, *ancestors(name, parents)]) for value, name in predicted.labels.items()}
        nearest = {value: structures[chain[0]] for value, chain in chains.items() if chain}
        values = [[value for value in nearest if nearest[value].members <= each.members] for each in structures]
        nested = [
            (inner, outer)
            for name in parents
            for inner in labelled([name])
            for outer in labelled(ancestors(name, parents))
        ]
        return cls(predicted.voxels, values, overlaps or {}, nested)

    @classmethod
    def empty(cls, labels: Labels) -> Prediction:
        return cls(np.zeros_like(labels.values), [()] * len(labels.annotated))


def mask_pairs(
    predicted: Prediction, labels: Labels, structures: Sequence[Structure]
) -> Iterator[tuple[int, Mask, Mask]]:
    """Yield the index, prediction and reference of each structure that the case was annotated for.

    Voxels that the labels ignore are left out of the prediction.
    """
    counted = [set(values) for values in predicted.values]
    for inner, outer in predicted.nested:
        if _is_annotated_inside(structures[inner], structures[outer], labels):
            counted[outer].update(predicted.values[inner])
    for index, (values, structure) in enumerate(zip(counted, structures, strict=True)):
        if labels.annotated[index]:
            mask = _mask_of(predicted.voxels, values)
            for value in predicted.overlaps.keys() & values:
                mask |= predicted.overlaps[value]
            if labels.ignored is not None:
                mask &= ~labels.ignored
            yield index, mask, _mask_of(labels.values, structure.members)


def _is_annotated_inside(inner: Structure, outer: Structure, labels: Labels) -> bool:
    """Return whether at least half of the inner structure lies in the outer one's reference mask.

    When each structure has its own mask or segment, only the case shows whether the liver's includes its tumours.
    """
    shared = inner.members & outer.members
    if not shared:
        return False
    inner_values = labels.values[_mask_of(labels.values, inner.members)]
    return bool(2 * np.count_nonzero(_mask_of(inner_values, shared)) >= len(inner_values))


def _mask_of(labels: LabelMap, values: Collection[int]) -> Mask:
    return np.isin(labels, list(values), kind="sort")  # For a few values, this kind makes plain comparisons.
