"""The structures that a data set labels."""

from collections.abc import Mapping
from dataclasses import dataclass

MAX_LABEL_VALUE = 2**24 - 1


@dataclass(frozen=True)
class Structure:
    """One structure to segment.

    `name` is None if the data gives none. `value` stands for the structure in output maps, and `members` are the values
    of `Labels.values` that belong to it. `colour`, as `#rrggbb`, is set if the masks mark it by a colour.
    """

    name: str | None
    value: int
    members: frozenset[int]
    colour: str | None = None

    def name_in(self, legend: Mapping[int | str, str]) -> str | None:
        """Return the structure's name in a legend. Colours come first, since each folder numbers them anew."""
        by_colour = any(isinstance(mark, str) for mark in legend)
        return legend.get(self.colour if by_colour and self.colour else self.value)

    def __str__(self) -> str:
        return self.name or f"label {self.value}"
