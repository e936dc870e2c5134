"""Joining the maps of a family's experts into one."""

from collections.abc import Mapping, Sequence

import numpy as np

from graftseg.labels.hierarchy import ancestors, containers, nearest_among
from graftseg.labels.maps import LabelMap
from graftseg.postprocessing.segmentation import Segmentation

_SLAB_VOXELS = 2**18  # so that no step copies the whole map


def join(
    segmentations: Sequence[Segmentation],
    owned: Sequence[Sequence[str]],
    values: Mapping[str, int],
    parents: Mapping[str, str],
    hosts: Mapping[str, Sequence[str]],
) -> LabelMap:
    """Return one label map in the family's `values`, from each expert's segmentation.

    A segmentation contributes only the structures in its entry of `owned`. A voxel keeps the first label that it
    gets, unless a later structure there is nested in that label, or has it among its `hosts`.
    """
    joined = np.zeros(segmentations[0].indices.shape, np.min_scalar_type(max(values.values())))
    step = max(_SLAB_VOXELS // joined[0].size, 1)
    slabs = [slice(start, start + step) for start in range(0, len(joined), step)]
    for segmentation, own in zip(segmentations, owned, strict=True):
        # A structure that another expert owns still counts as part of this expert's structure around it.
        kept = [nearest_among(name, own, parents) for name in segmentation.names]
        lookup = np.array([0, *(values[name] if name else 0 for name in kept)], joined.dtype)
        nested = {}
        for name in sorted(own, key=lambda name: len(ancestors(name, parents))):
            if outer := [values[other] for other in containers(name, parents, hosts) if other in values]:
                nested[values[name]] = outer
        for slab in (slab for slab in slabs if segmentation.indices[slab].any()):
            labels, target = lookup.take(segmentation.indices[slab]), joined[slab]
            np.copyto(target, labels, where=target == 0)
            for value, outer in nested.items():
                target[(labels == value) & np.isin(target, outer, kind="sort")] = value
    return joined
