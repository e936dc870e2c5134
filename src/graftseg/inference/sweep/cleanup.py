"""Removing stray pieces of the structures that came in one piece in the training labels."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graftseg.inference.nesting import ancestors, places_within
from graftseg.scans.writing import CERTAIN
from graftseg.store.records import Structure

Box = tuple[slice, ...]

_KEPT_SHARE = 0.5  # a piece that rivals the largest may be the right one, or a true second
SURE = 0.9
"""What could be a second lesion is kept if its probability anywhere passes this."""


def pieces(mask: NDArray[np.bool_]) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """A mask's connected pieces, numbered from 1, and the voxels in each. Corners connect."""
    from scipy import ndimage

    numbered, _ = ndimage.label(mask, np.ones((3, 3, 3), bool))
    return numbered, np.bincount(numbered[mask])[1:]


def boxes(labels: NDArray[Any], groups: Iterable[Iterable[int]]) -> list[Box | None]:
    """For each group of label values, the box around its voxels. None where it has none."""
    from scipy import ndimage

    singles = dict(enumerate(ndimage.find_objects(labels), 1))
    return [enclosing_box(singles.get(int(value)) for value in group) for group in groups]


def enclosing_box(parts: Iterable[Box | None]) -> Box | None:
    axes = zip(*filter(None, parts), strict=True)
    return tuple(slice(min(span.start for span in axis), max(span.stop for span in axis)) for axis in axes) or None


def box_around(mask: NDArray[np.bool_]) -> Box | None:
    return boxes(mask.view(np.uint8), [[1]])[0]


def drop_strays(
    labels: NDArray[Any],
    confidence: NDArray[np.uint8],
    structures: Sequence[Structure],
    parents: Mapping[str, str],
) -> None:
    """In place, in a map (Z, Y, X) of 1 + each structure's index. A stray goes to the structure around it, if any."""
    names, anatomy = [structure.name for structure in structures], known_single(structures, parents)
    around = {name: [names.index(outer) + 1 for outer in ancestors(name, parents) if outer in names] for name in names}
    single = sorted((s.name for s in structures if s.single_piece), key=lambda name: -len(around[name]))
    groups = [np.add(places_within(name, names, parents), 1) for name in single]
    for name, group, box in zip(single, groups, boxes(labels, groups) if groups else (), strict=True):
        if box is None:
            continue
        numbered, sizes = pieces(np.isin(labels[box], group, kind="sort"))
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
    organs = {each.name for each in outermost if (each.prior.is_organ if each.prior else each.single_piece)}
    return organs if len(organs) > 1 else organs & set(parents.values())
