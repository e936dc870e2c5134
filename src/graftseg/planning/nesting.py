"""Which structures of one label map lie inside or overlap others."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from graftseg.config.planning import NestingRules, StructureRules
from graftseg.labels.hierarchy import INSIDE, OUTER_SIZE, ancestors
from graftseg.planning.cavities import Position, is_cavity
from graftseg.planning.shapes import Measured, Shape, is_expected


def enclosing(cases: Sequence[Sequence[Shape | None]], inner: int, rules: NestingRules) -> int | None:
    """Return the index of the smallest structure that holds this one, by covering it or by surrounding it.

    A wall surrounds its cavity without holding it, unless the wall's own label includes the cavity.
    """
    seen = [(shape, case) for case in cases if (shape := case[inner])]
    if not seen:
        return None
    enclosure = np.mean([shape.enclosure[: len(case)] for shape, case in seen], 0)
    covered = np.mean([shape.overlap[: len(case)] == 1 for shape, case in seen], 0)
    sizes = np.median([[(s.voxels if s else 0) / shape.voxels for s in case] for shape, case in seen], 0)
    surrounds = (enclosure >= rules.enclosed_share) & (sizes >= OUTER_SIZE)
    for outer in np.flatnonzero(surrounds).tolist():
        surrounds[outer] = not _is_cavity(cases, inner, outer, rules)
    holds = surrounds | ((covered >= rules.enclosed_share) & (sizes > 1))
    return int(np.where(holds, sizes, np.inf).argmin()) if holds.any() else None


def _is_cavity(cases: Sequence[Sequence[Shape | None]], inner: int, outer: int, rules: NestingRules) -> bool:
    pairs = [(case[inner], wall) for case in cases if (wall := case[outer])]
    positions = [
        Position.of(own.main_corners, wall.main_corners) for own, wall in pairs if own and own.overlap[outer] < INSIDE
    ]
    return is_expected([own for own, _ in pairs]) and is_cavity(positions, len(pairs), rules.cavity_width, rules)


def overlapping(
    cases: Sequence[Measured], names: Sequence[str], parents: Mapping[str, str], rules: StructureRules
) -> set[str]:
    """Return the structures that share voxels with one that is neither around them nor inside them."""
    found = set()
    for index, name in enumerate(names):
        shares = [shape.overlap[: len(names)] for case in cases if (shape := case.shapes[index])]
        for other in itertools.compress(names, np.mean(shares, 0) > rules.overlap_share if shares else ()):
            if other not in (name, *ancestors(name, parents)) and name not in ancestors(other, parents):
                found |= {name, other}
    return found
