"""Which structures lie inside which, from a map of each structure's parent."""

from collections.abc import Iterable, Mapping


def ancestors(name: str, parents: Mapping[str, str]) -> list[str]:
    """The structures around this one, innermost first."""
    return [parents[name], *ancestors(parents[name], parents)] if name in parents else []


def within(name: str, names: Iterable[str], parents: Mapping[str, str]) -> list[bool]:
    """For each of `names`, whether it is this structure or lies inside it."""
    return [other == name or name in ancestors(other, parents) for other in names]
