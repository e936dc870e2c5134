"""Setting a predicted label map beside a case's labels, structure by structure."""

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

Pair = tuple[str, Mask, Mask]
"""A structure's name, prediction and reference."""


@dataclass(frozen=True)
class NamedMap:
    """A predicted label map (Z, Y, X), with the name of each value and each structure's parent."""

    voxels: LabelMap
    labels: Mapping[int, str]
    parents: Mapping[str, str]

    @classmethod
    def of(cls, result: Result) -> NamedMap:
        """Raises DataError if the result has no map."""
        if result.voxels is None:
            raise DataError(f"unrecognized. {result.message}")
        return cls(result.voxels, result.labels, result.parents)


@dataclass(frozen=True)
class Prediction:
    """A map and, for each of the data's structures, the values in it that count as that.

    `overlaps` has the whole mask of each value whose structure was learned as overlapping another.
    `nested` has the places of each inner and outer structure of the data that the model nests.
    """

    voxels: LabelMap
    counted: Sequence[Collection[int]]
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
        """A map, to be held against the data's `structures`, which the model calls `names`."""
        counted = counted_as(structures, names, predicted.labels, predicted.parents)
        return cls(predicted.voxels, counted, overlaps or {}, nested_pairs(names, predicted.parents))

    @classmethod
    def empty(cls, labels: Labels) -> Prediction:
        return cls(np.zeros_like(labels.values), [()] * len(labels.annotated))


def counted_as(
    structures: Sequence[Structure],
    names: Sequence[str],
    labels: Mapping[int, str],
    parents: Mapping[str, str],
) -> list[list[int]]:
    """For each of the data's structures, called `names`, the predicted values that count as it.

    A predicted structure that the data does not label counts as the one around it: to a data set with no
    tumours, a tumour is liver. One that it does label counts towards every region that covers it.
    """
    by_key = {name_key(name): structure for name, structure in zip(names, structures, strict=True)}
    nearest = {
        value: next((by_key[key] for key in map(name_key, (name, *ancestors(name, parents))) if key in by_key), None)
        for value, name in labels.items()
    }
    return [[v for v, found in nearest.items() if found and found.members <= s.members] for s in structures]


def nested_pairs(names: Sequence[str], parents: Mapping[str, str]) -> list[tuple[int, int]]:
    places = {name_key(name): place for place, name in enumerate(names)}
    pairs = ((name_key(inner), name_key(outer)) for inner in parents for outer in ancestors(inner, parents))
    return [(places[inner], places[outer]) for inner, outer in pairs if inner in places and outer in places]


def named_pairs(
    predicted: Prediction, labels: Labels, structures: Sequence[Structure], names: Sequence[str | None]
) -> Iterator[Pair]:
    """`mask_pairs` of the structures that have a name."""
    return ((name, mask, truth) for i, mask, truth in mask_pairs(predicted, labels, structures) if (name := names[i]))


def mask_pairs(
    predicted: Prediction, labels: Labels, structures: Sequence[Structure]
) -> Iterator[tuple[int, Mask, Mask]]:
    """Index, prediction and reference of each structure that the case was labelled for, less ignored voxels."""
    counted = [set(values) for values in predicted.counted]
    for inner, outer in predicted.nested:
        if _is_drawn_inside(structures[inner], structures[outer], labels):
            counted[outer].update(predicted.counted[inner])
    for index, (values, structure) in enumerate(zip(counted, structures, strict=True)):
        if labels.annotated[index]:
            mask = _among(predicted.voxels, values)
            for value in predicted.overlaps.keys() & values:
                mask |= predicted.overlaps[value]
            if labels.ignored is not None:
                mask &= ~labels.ignored
            yield index, mask, _among(labels.values, structure.members)


def _is_drawn_inside(inner: Structure, outer: Structure, labels: Labels) -> bool:
    """With a mask or a segment for each, only the case itself shows whether the liver's includes its tumours."""
    shared = inner.members & outer.members
    if not shared:
        return False
    own = labels.values[_among(labels.values, inner.members)]
    return bool(2 * np.count_nonzero(_among(own, shared)) >= len(own))


def _among(labels: LabelMap, values: Collection[int]) -> Mask:
    return np.isin(labels, list(values), kind="sort")  # for a few values, plain comparisons
