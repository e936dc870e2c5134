"""An exponential moving average of a network's weights."""

from collections.abc import Mapping

from torch import Tensor


class WeightAverage:
    """Each update moves the `weights` the share `rate` of the way to the latest ones."""

    def __init__(self, rate: float) -> None:
        self._rate = rate
        self.weights: dict[str, Tensor] = {}

    def update(self, latest: Mapping[str, Tensor]) -> None:
        self.weights = {
            name: self.weights[name].lerp(weight, self._rate)
            if self.weights and weight.is_floating_point()
            else weight.clone()
            for name, weight in latest.items()
        }
