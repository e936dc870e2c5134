"""The arithmetic of the page's charts. Places are percentages, so that a chart fits any width."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_NEAREST, _FARTHEST = 1 / 8, 8.0
_GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    step: float

    @classmethod
    def around(cls, values: Sequence[float]) -> Scale:
        """From 0, or from below the least value, in at most five round steps."""
        low, high = min(0.0, *values), max(0.0, *values)
        span = high - low or 1.0
        power = 10 ** math.floor(math.log10(span / 5))
        step = next(power * factor for factor in (1, 2, 5, 10) if span / (power * factor) <= 5)
        return cls(math.floor(low / step) * step, max(math.ceil(high / step), 1) * step, step)

    def place(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        values = (self.low + index * self.step for index in range(round((self.high - self.low) / self.step) + 1))
        return [(self.place(value), f"{value:g}") for value in values]


@dataclass(frozen=True)
class Curve:
    across: Scale
    up: Scale
    path: str

    @classmethod
    def through(cls, steps: Sequence[float], values: Sequence[float]) -> Curve:
        across, up = Scale.around(steps), Scale.around(values)
        points = [f"{across.place(x):g} {100 - up.place(y):g}" for x, y in zip(steps, values, strict=True)]
        return cls(across, up, f"M{'L'.join(points)}h0")


def strip(values: Iterable[float], most: float) -> str:
    """An SVG path with a dot for each value, from 0 to `most`. They are spread up and down, to be told apart."""
    places = (round(100 * value / most, 1) for value in values)
    return "".join(f"M{place:g} {20 + 60 * ((0.5 + n * _GOLDEN) % 1):.0f}h0" for n, place in enumerate(places))


def distance_place(ratio: float) -> float:
    """On a logarithmic scale, with the limit of acceptance in the middle."""
    return 100 * math.log(min(max(ratio, _NEAREST), _FARTHEST) / _NEAREST) / math.log(_FARTHEST / _NEAREST)
