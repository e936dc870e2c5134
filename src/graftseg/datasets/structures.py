"""The named things that a data set labels."""

from collections.abc import Mapping
from dataclasses import dataclass

MAX_LABEL_VALUE = 2**24 - 1


@dataclass(frozen=True)
class Structure:
    """One thing to segment.

    `name` is None where the data gives none. `value` stands for it in output maps, and `members` are the
    values of `Labels.values` that belong to it. `colour`, as `#rrggbb`, is set where masks mark it by one.
    """

    name: str | None
    value: int
    members: frozenset[int]
    colour: str | None = None

    def name_in(self, legend: Mapping[int | str, str]) -> str | None:
        """Its name in a legend of colours or of values. Colours are numbered per folder, so they come first."""
        by_colour = any(isinstance(mark, str) for mark in legend)
        return legend.get(self.colour if by_colour and self.colour else self.value)

    def __str__(self) -> str:
        return self.name or f"label {self.value}"
