"""Finding the structures that are lesions, of which training can add synthetic examples."""

from collections.abc import Mapping, Sequence

import numpy as np

from graftseg.config.planning import PlanningSettings
from graftseg.labels.hierarchy import indices_within
from graftseg.planning.shapes import Measured, annotated_shapes, is_organ
from graftseg.transforms.lesion_synthesis import Lesion
from graftseg.transforms.slice_cache import Entry


def find_lesions(
    entries: Sequence[Entry],
    measured: Sequence[Measured],
    names: Sequence[str],
    parents: Mapping[str, str],
    settings: PlanningSettings,
) -> list[Lesion]:
    """Find the structures that lie in an organ, are often absent or vary widely in size, and are mostly visible."""
    rules, lesions = settings.lesions, []
    organs = [name for index, name in enumerate(names) if is_organ(annotated_shapes(measured, index), settings)]
    for index, name in enumerate(names):
        if name in organs or parents.get(name) not in organs:
            continue
        organ = names.index(parents[name])
        holding = [entry for entry in entries if index in entry.foreground]
        pairs = [(entry.brightness[index], entry.brightness[organ]) for entry in holding if organ in entry.foreground]
        contrasts = [
            own.median - around.median
            for own, around in pairs
            if (np.abs(own.median - around.median) > rules.least_contrast * around.spread).any()
        ]
        if len(contrasts) >= max(len(pairs) / 2, rules.least_examples):
            nested = [other for other in indices_within(names[organ], names, parents) if other != organ]
            has_organ = len(pairs) >= rules.organ_annotated_share * len(holding)
            lesions.append(Lesion(index, organ, nested, np.array(contrasts), has_organ))
    return lesions
