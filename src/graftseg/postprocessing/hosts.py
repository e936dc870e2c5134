"""The organs that hold a lesion in one scan, whether or not they held it in training."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from graftseg.labels.components import connected_components
from graftseg.labels.hierarchy import INSIDE, OUTER_SIZE, ancestors
from graftseg.postprocessing.segmentation import Segmentation, StructureMasks
from graftseg.store.records import Expert, family_hosts

_FRAGMENT = 0.1  # of the largest connected component


def hosts_in_scan(masks: StructureMasks, family: Sequence[Expert]) -> dict[str, tuple[str, ...]]:
    """The family's hosts, and for each lesion every earlier expert's structure that holds one of its components.

    A lesion is a structure that lies in another, or that varies in presence or size as organs do not. One that only
    reaches over into an organ is not held by it. `masks` has the structures in the order in which they claim voxels.
    """
    hosts, names = family_hosts(family), list(masks.segmentations)
    priors = {structure.name: structure.prior for expert in family for structure in expert.structures}
    for place, name in enumerate(names):
        is_nested, prior = name in hosts or name in masks.parents, priors[name]
        if not is_nested and (prior is None or prior.is_organ):
            continue
        known = {*ancestors(name, masks.parents), *hosts.get(name, ())}
        others = [
            other for other in names[:place] if other not in known and name not in ancestors(other, masks.parents)
        ]
        # An organ that scans often cut off varies too, and its fragments are false positives.
        least = 0 if is_nested else _FRAGMENT
        for frame, segmentation in enumerate(masks.segmentations[name]):
            rivals = {other: masks.segmentations[other][frame] for other in others}
            if found := tuple(_holders(name, segmentation, rivals, masks.parents, least)):
                hosts[name] = tuple(dict.fromkeys((*hosts.get(name, ()), *found)))
    return hosts


def without_lesions_of_absent_organs(
    segmentations: Mapping[str, Segmentation], parents: Mapping[str, str], hosts: Mapping[str, Sequence[str]]
) -> dict[str, Segmentation]:
    """Erase each nested structure whose organs another expert segments, and finds nowhere in the scan.

    `segmentations` are one frame's, by structure. An expert for a lesion may never have seen a scan without its organ.
    """
    segmentations = dict(segmentations)
    for name in segmentations.keys() & parents.keys():
        own, organs = segmentations[name], {parents[name], *hosts.get(name, ())}
        if all(organ in segmentations and segmentations[organ] is not own for organ in organs) and not any(
            segmentations[organ].box(organ, parents) for organ in organs
        ):
            cleaned = own.without(name, parents)
            segmentations = {
                each: cleaned if segmentation is own else segmentation for each, segmentation in segmentations.items()
            }
    return segmentations


def _holders(
    name: str, segmentation: Segmentation, rivals: Mapping[str, Segmentation], parents: Mapping[str, str], least: float
) -> Iterator[str]:
    """Those of the `rivals` that hold a component with at least that share of the largest one's voxels."""
    rivals = {other: theirs for other, theirs in rivals.items() if theirs is not segmentation}
    if not rivals or not (box := segmentation.box(name, parents)):
        return
    mask = segmentation.mask(name, parents, box)
    numbered, sizes = connected_components(mask)
    components = numbered[mask] - 1
    for other, theirs in rivals.items():
        value = theirs.names.index(other) + 1
        shared = np.bincount(components[theirs.indices[box][mask] == value], minlength=len(sizes))
        held = sizes[(shared >= INSIDE * sizes) & (sizes >= least * sizes.max())]
        if len(held) and np.count_nonzero(theirs.indices == value) >= OUTER_SIZE * held.min():
            yield other
