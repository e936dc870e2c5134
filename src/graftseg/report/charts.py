"""The geometry of the page's charts. Positions are percentages, so that a chart fits any width."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_MIN_DISTANCE, _MAX_DISTANCE = 1 / 8, 8.0
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    step: float

    @classmethod
    def around(cls, values: Sequence[float]) -> Axis:
        """Return an axis that covers 0 and all the values, in about five round steps."""
        low, high = min(0.0, *values), max(0.0, *values)
        span = high - low or 1.0
        power = 10 ** math.floor(math.log10(span / 5))
        step = next(power * factor for factor in (1, 2, 5, 10) if span / (power * factor) <= 5)
        return cls(math.floor(low / step) * step, max(math.ceil(high / step), 1) * step, step)

    def position(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        values = (self.low + index * self.step for index in range(round((self.high - self.low) / self.step) + 1))
        return [(self.position(value), f"{value:g}") for value in values]


@dataclass(frozen=True)
class Curve:
    x_axis: Axis
    y_axis: Axis
    path: str

    @classmethod
    def through(cls, steps: Sequence[float], values: Sequence[float]) -> Curve:
        x_axis, y_axis = Axis.around(steps), Axis.around(values)
        points = [f"{x_axis.position(x):g} {100 - y_axis.position(y):g}" for x, y in zip(steps, values, strict=True)]
        return cls(x_axis, y_axis, f"M{'L'.join(points)}h0")


def strip_plot(values: Iterable[float], maximum: float) -> str:
    """Return an SVG path with a dot for each value, on an axis from 0 to `maximum`. Dots are jittered vertically."""
    positions = (round(100 * value / maximum, 1) for value in values)
    return "".join(f"M{x:g} {20 + 60 * ((0.5 + n * _GOLDEN_RATIO) % 1):.0f}h0" for n, x in enumerate(positions))


def distance_position(ratio: float) -> float:
    """Return a routing distance's position on a logarithmic axis that has the limit of acceptance in the middle."""
    return 100 * math.log(min(max(ratio, _MIN_DISTANCE), _MAX_DISTANCE) / _MIN_DISTANCE, _MAX_DISTANCE / _MIN_DISTANCE)
