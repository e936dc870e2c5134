"""Setting a predicted label map beside a case's labels, structure by structure."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from graftseg.datasets import Labels, Structure, name_key
from graftseg.inference.drawing import LabelMap
from graftseg.inference.nesting import ancestors

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Prediction:
    """A map and, for each of the data's structures, the values in it that count as that.

    `overlaps` has the whole mask of each value whose structure was learned as overlapping another.
    """

    voxels: LabelMap
    counted: Sequence[Collection[int]]
    overlaps: Mapping[int, Mask] = field(default_factory=dict)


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


def mask_pairs(
    predicted: Prediction, labels: Labels, structures: Sequence[Structure]
) -> Iterator[tuple[int, Mask, Mask]]:
    """Index, prediction and reference of each structure that the case was labelled for, less ignored voxels."""
    for index, (values, structure) in enumerate(zip(predicted.counted, structures, strict=True)):
        if labels.drawn[index]:
            mask = _among(predicted.voxels, values)
            for value in predicted.overlaps.keys() & values:
                mask |= predicted.overlaps[value]
            if labels.ignored is not None:
                mask &= ~labels.ignored
            yield index, mask, _among(labels.values, structure.members)


def _among(labels: LabelMap, values: Collection[int]) -> Mask:
    return np.isin(labels, list(values), kind="sort")  # for a few values, plain comparisons
