"""Query the label hierarchy: which structures lie inside which, given a map from each structure to its parent."""

from collections.abc import Container, Iterable, Mapping, Sequence

INSIDE = 0.6
"""A structure lies inside another if at least this fraction of its voxels do."""

OUTER_SIZE = 2.0
"""A structure holds another only if it is this many times larger."""


def ancestors(name: str, parents: Mapping[str, str]) -> list[str]:
    """Return the structures around this one, innermost first."""
    return [parents[name], *ancestors(parents[name], parents)] if name in parents else []


def containers(name: str, parents: Mapping[str, str], hosts: Mapping[str, Sequence[str]]) -> list[str]:
    """Return the structures whose voxels this one may take: its ancestors, and its own and their hosts."""
    around = ancestors(name, parents)
    return around + [host for each in (name, *around) for host in hosts.get(each, ())]


def within(name: str, names: Iterable[str], parents: Mapping[str, str]) -> list[bool]:
    """Return for each of `names` whether it is this structure or lies inside it."""
    return [other == name or name in ancestors(other, parents) for other in names]


def indices_within(name: str, names: Iterable[str], parents: Mapping[str, str]) -> list[int]:
    """Return the indices in `names` of this structure and of those that lie inside it."""
    return [index for index, is_inside in enumerate(within(name, names, parents)) if is_inside]


def depths(names: Sequence[str], parents: Mapping[str, str]) -> list[int]:
    """Return for each of `names` how many of the others lie around it."""
    return [sum(outer in names for outer in ancestors(name, parents)) for name in names]


def values_within(name: str, names: Iterable[str], parents: Mapping[str, str]) -> list[int]:
    """Return the label values of this structure and of those inside it, in a map that numbers `names` from 1."""
    return [index + 1 for index in indices_within(name, names, parents)]


def nearest_among(name: str, candidates: Container[str], parents: Mapping[str, str]) -> str | None:
    """Return the structure itself if it is a candidate, and else the innermost candidate around it."""
    return next((each for each in (name, *ancestors(name, parents)) if each in candidates), None)
