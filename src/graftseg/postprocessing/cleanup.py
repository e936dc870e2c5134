"""Removing stray pieces of the structures that came in one piece in the training labels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graftseg.labels.boxes import boxes
from graftseg.labels.components import connected_components
from graftseg.labels.hierarchy import ancestors, values_within
from graftseg.postprocessing.plausibility import outside_scan
from graftseg.postprocessing.segmentation import Segmentation
from graftseg.scans.writing import CERTAIN
from graftseg.store.records import Structure, organ_priors

_KEPT_SHARE = 0.5  # a piece that rivals the largest may be the right one, or a true second
SURE = 0.9
"""What could be a second lesion is kept if its probability anywhere passes this."""


def remove_small_components(
    labels: NDArray[Any],
    confidence: NDArray[np.uint8],
    structures: Sequence[Structure],
    parents: Mapping[str, str],
) -> None:
    """In place, in a map (Z, Y, X) of 1 + each structure's index. A stray goes to the structure around it, if any."""
    names, anatomy = [structure.name for structure in structures], known_single(structures, parents)
    around = {name: [names.index(outer) + 1 for outer in ancestors(name, parents) if outer in names] for name in names}
    single = sorted((s.name for s in structures if s.single_component), key=lambda name: -len(around[name]))
    groups = [values_within(name, names, parents) for name in single]
    for name, group, box in zip(single, groups, boxes(labels, groups) if groups else (), strict=True):
        if box is None:
            continue
        numbered, sizes = connected_components(np.isin(labels[box], group, kind="sort"))
        if len(sizes) > 1:
            is_stray = np.append(False, sizes < _KEPT_SHARE * sizes.max())
            if name not in anatomy:
                is_stray[numbered[confidence[box] > SURE * CERTAIN]] = False
            labels[box][is_stray[numbered]] = (*around[name], 0)[0]


def known_single(structures: Sequence[Structure], parents: Mapping[str, str]) -> set[str]:
    """The structures of which a patient has only one: organs among other organs, or with something nested in them.

    Any other could be a lesion. That each training case had one proves nothing about the next.
    """
    names = {structure.name for structure in structures}
    outermost = (structure for structure in structures if parents.get(structure.name) not in names)
    organs = {each.name for each in outermost if (each.prior.is_organ if each.prior else each.single_component)}
    return organs if len(organs) > 1 else organs & set(parents.values())


def remove_organs_outside_scan(
    segmentation: Segmentation, structures: Sequence[Structure], parents: Mapping[str, str]
) -> Segmentation:
    """Erase the organs that lie outside the scan. What could be a lesion stays, if the network is sure of it."""
    for organ in outside_scan(segmentation.measurements, organ_priors(structures, parents)):
        if not segmentation.measurements[organ].is_confident or organ in known_single(structures, parents):
            segmentation = segmentation.without(organ, parents)
    return segmentation
