"""An exponential moving average of a network's weights."""

from collections.abc import Mapping

from torch import Tensor


class WeightAverage:
    """Each update moves the `weights` this `share` of the way."""

    def __init__(self, share: float) -> None:
        self._share = share
        self.weights: dict[str, Tensor] = {}

    def update(self, latest: Mapping[str, Tensor]) -> None:
        self.weights = {
            name: self.weights[name].lerp(weight, self._share)
            if self.weights and weight.is_floating_point()
            else weight.clone()
            for name, weight in latest.items()
        }
