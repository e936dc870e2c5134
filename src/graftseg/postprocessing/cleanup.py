"""Removing false positives: small connected components, and organs that lie outside the scan."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from graftseg.config.prediction import Postprocessing
from graftseg.labels.boxes import boxes
from graftseg.labels.components import connected_components
from graftseg.labels.hierarchy import ancestors, values_within
from graftseg.labels.maps import LabelMap
from graftseg.postprocessing.plausibility import outside_scan
from graftseg.postprocessing.segmentation import Segmentation
from graftseg.scans.writing import PROBABILITY_SCALE
from graftseg.store.records import Structure, organ_priors


def remove_small_components(
    labels: LabelMap,
    confidence: NDArray[np.uint8],
    structures: Sequence[Structure],
    parents: Mapping[str, str],
    settings: Postprocessing,
) -> None:
    """Remove the small connected components of each structure that had only one in the training labels.

    `labels` (Z, Y, X) holds 1 + each structure's index, and is changed in place. A removed component takes the label
    of the structure around it, if there is one. A component that rivals the largest stays, since it may be the right
    one, or a true second one.
    """
    names, organs = [structure.name for structure in structures], known_single(structures, parents)
    around = {name: [names.index(outer) + 1 for outer in ancestors(name, parents) if outer in names] for name in names}
    single = sorted((s.name for s in structures if s.single_component), key=lambda name: -len(around[name]))
    groups = [values_within(name, names, parents) for name in single]
    for name, group, box in zip(single, groups, boxes(labels, groups) if groups else (), strict=True):
        if box is None:
            continue
        components, sizes = connected_components(np.isin(labels[box], group, kind="sort"))
        if len(sizes) > 1:
            is_removed = np.append(False, sizes < settings.least_component_share * sizes.max())
            if name not in organs:
                is_removed[components[confidence[box] > settings.second_lesion_probability * PROBABILITY_SCALE]] = False
            labels[box][is_removed[components]] = (*around[name], 0)[0]


def known_single(structures: Sequence[Structure], parents: Mapping[str, str]) -> set[str]:
    """Return the structures of which a patient has only one: organs among other organs, or with something in them.

    Any other structure could be a lesion. That each training case had one proves nothing about the next case.
    """
    names = {structure.name for structure in structures}
    outermost = (structure for structure in structures if parents.get(structure.name) not in names)
    organs = {each.name for each in outermost if (each.prior.is_organ if each.prior else each.single_component)}
    return organs if len(organs) > 1 else organs & set(parents.values())


def remove_organs_outside_scan(
    segmentation: Segmentation, structures: Sequence[Structure], parents: Mapping[str, str]
) -> Segmentation:
    """Erase the organs that lie outside the scan. One that could be a lesion stays if it was found confidently."""
    for organ in outside_scan(segmentation.measurements, organ_priors(structures, parents)):
        if not segmentation.measurements[organ].is_confident or organ in known_single(structures, parents):
            segmentation = segmentation.without(organ, parents)
    return segmentation
