"""Finding a lesion's hosts: the organs that contain it in one scan, whether or not they did in training."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from graftseg.labels.components import connected_components
from graftseg.labels.hierarchy import INSIDE, OUTER_SIZE, ancestors
from graftseg.postprocessing.segmentation import Segmentation, StructureMasks
from graftseg.store.records import Expert, family_hosts


def hosts_in_scan(masks: StructureMasks, family: Sequence[Expert]) -> dict[str, tuple[str, ...]]:
    """Return the family's hosts, and add for each lesion every earlier structure that contains a component of it.

    A lesion is a structure that is nested in another, or that varies in presence or size as organs do not. An organ
    that it only reaches into is no host. `masks` has the structures in the order in which they claim voxels.
    """
    hosts, names = family_hosts(family), list(masks.segmentations)
    known_from = {each.name: (each.prior, expert.plan) for expert in family for each in expert.structures}
    for index, name in enumerate(names):
        prior, plan = known_from[name]
        is_nested = name in hosts or name in masks.parents
        if not is_nested and (prior is None or prior.is_organ):
            continue
        known = {*ancestors(name, masks.parents), *hosts.get(name, ())}
        others = [
            other for other in names[:index] if other not in known and name not in ancestors(other, masks.parents)
        ]
        # An organ that scans often truncate varies in size too, and its fragments are false positives.
        least = 0 if is_nested else plan.postprocessing.hosted_component_share
        for frame, segmentation in enumerate(masks.segmentations[name]):
            candidates = {other: masks.segmentations[other][frame] for other in others}
            if found := tuple(_containing(name, segmentation, candidates, masks.parents, least)):
                hosts[name] = tuple(dict.fromkeys((*hosts.get(name, ()), *found)))
    return hosts


def without_lesions_of_absent_organs(
    segmentations: Mapping[str, Segmentation], parents: Mapping[str, str], hosts: Mapping[str, Sequence[str]]
) -> dict[str, Segmentation]:
    """Erase a lesion if another expert segments its organs, and found none of them in the scan.

    `segmentations` are one frame's, by structure. An expert for a lesion may never have seen a scan without its
    organ.
    """
    segmentations = dict(segmentations)
    for name in segmentations.keys() & parents.keys():
        own, organs = segmentations[name], {parents[name], *hosts.get(name, ())}
        has_other_expert = all(segmentations.get(organ, own) is not own for organ in organs)
        if has_other_expert and not any(segmentations[organ].box(organ, parents) for organ in organs):
            cleaned = own.without(name, parents)
            segmentations |= {each: cleaned for each, theirs in segmentations.items() if theirs is own}
    return segmentations


def _containing(
    name: str,
    segmentation: Segmentation,
    candidates: Mapping[str, Segmentation],
    parents: Mapping[str, str],
    least: float,
) -> Iterator[str]:
    """Yield each of the `candidates` that contains a component with the `least` share of the largest one's voxels."""
    candidates = {other: theirs for other, theirs in candidates.items() if theirs is not segmentation}
    if not candidates or not (box := segmentation.box(name, parents)):
        return
    mask = segmentation.mask(name, parents, box)
    numbered, sizes = connected_components(mask)
    components = numbered[mask] - 1
    for other, theirs in candidates.items():
        value = theirs.names.index(other) + 1
        shared = np.bincount(components[theirs.indices[box][mask] == value], minlength=len(sizes))
        contained = sizes[(shared >= INSIDE * sizes) & (sizes >= least * sizes.max())]
        if len(contained) and np.count_nonzero(theirs.indices == value) >= OUTER_SIZE * contained.min():
            yield other
