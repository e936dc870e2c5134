"""Which structures lie inside which, from a map of each structure's parent."""

from collections.abc import Container, Iterable, Mapping, Sequence

INSIDE = 0.6
"""The share of a structure's voxels that have to lie within another for it to lie inside."""

OUTER_SIZE = 2.0
"""A structure holds another only if it is this many times larger."""


def ancestors(name: str, parents: Mapping[str, str]) -> list[str]:
    """The structures around this one, innermost first."""
    return [parents[name], *ancestors(parents[name], parents)] if name in parents else []


def within(name: str, names: Iterable[str], parents: Mapping[str, str]) -> list[bool]:
    """For each of `names`, whether it is this structure or lies inside it."""
    return [other == name or name in ancestors(other, parents) for other in names]


def indices_within(name: str, names: Iterable[str], parents: Mapping[str, str]) -> list[int]:
    """The places among `names` of this structure and of those that lie inside it."""
    return [place for place, is_inside in enumerate(within(name, names, parents)) if is_inside]


def depths(names: Sequence[str], parents: Mapping[str, str]) -> list[int]:
    """For each of `names`, how many of the others lie around it."""
    return [sum(outer in names for outer in ancestors(name, parents)) for name in names]


def values_within(name: str, names: Iterable[str], parents: Mapping[str, str]) -> list[int]:
    """The same as label values, in a map that numbers `names` from 1."""
    return [index + 1 for index in indices_within(name, names, parents)]


def nearest_among(name: str, candidates: Container[str], parents: Mapping[str, str]) -> str | None:
    """Return the structure itself if it is a candidate, and else the innermost candidate around it."""
    return next((each for each in (name, *ancestors(name, parents)) if each in candidates), None)
