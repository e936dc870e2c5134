"""Which structures are lesions that can be synthesised."""

from collections.abc import Mapping, Sequence

import numpy as np

from graftseg.labels.hierarchy import indices_within
from graftseg.planning.shapes import Measured, annotated_shapes, is_organ
from graftseg.transforms.lesion_synthesis import Lesion
from graftseg.transforms.slice_cache import Entry

_VISIBLE = 0.6  # contrast, in standard deviations of the organ's own values


_LEAST_EXAMPLES = 3


def find_lesions(
    entries: Sequence[Entry], measured: Sequence[Measured], names: Sequence[str], parents: Mapping[str, str]
) -> list[Lesion]:
    """The structures that come and go, or vary widely in size, inside an organ, and that mostly stand out from it."""
    lesions = []
    for index, name in enumerate(names):
        if parents.get(name) not in names or is_organ(annotated_shapes(measured, index)):
            continue
        organ = names.index(parents[name])
        pairs = [(e.brightness[index], e.brightness[organ]) for e in entries if {index, organ} <= e.foreground.keys()]
        visible = [
            own.median - around.median
            for own, around in pairs
            if (np.abs(own.median - around.median) > _VISIBLE * around.spread).any()
        ]
        if is_organ(annotated_shapes(measured, organ)) and len(visible) >= max(len(pairs) / 2, _LEAST_EXAMPLES):
            nested = [other for other in indices_within(names[organ], names, parents) if other != organ]
            is_guided = len(pairs) >= 0.8 * sum(index in entry.foreground for entry in entries)
            lesions.append(Lesion(index, organ, nested, np.array(visible), is_guided))
    return lesions
