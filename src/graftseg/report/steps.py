"""A scan's result at each step of the model's growth: from its first expert alone, its first two, and so on."""

from collections.abc import Hashable, Iterator
from dataclasses import replace

from graftseg.inference.predictor import Predictor
from graftseg.inference.result import Result
from graftseg.inference.routes import Route
from graftseg.networks.cache import ModelCache
from graftseg.routing.router import owners
from graftseg.scans import Scan
from graftseg.store.records import Expert


class Routed(Predictor):
    """The model's first `count` experts, for the one scan that took this `route` through all of them.

    An expert's verdict depends on no other, so the scan need not be routed again.
    """

    def __init__(self, cache: ModelCache, route: Route, count: int, probabilities: bool = False) -> None:
        cut = cache.of(replace(cache.model, experts=cache.model.experts[:count]))
        super().__init__(cut, probabilities=probabilities)
        self._taken = replace(route, owners=owners(route.matches[:count]), matches=route.matches[:count])

    def predict(self, scan: Scan, route: Route | None = None) -> Result:
        return super().predict(scan, self._taken)

    @property
    def influences(self) -> Hashable:
        """Equal for two steps whose masks cannot differ, and None for one that refuses the scan."""
        route = self._taken
        if not route.owners:
            return None
        segmentation = {expert.name for expert in route.owners.values()}
        return tuple(expert.name for expert in self.candidates if _has_a_say(expert, route.family, segmentation))


def steps(cache: ModelCache, route: Route) -> Iterator[Routed]:
    return (Routed(cache, route, count + 1) for count in range(len(cache.model.experts)))


def _has_a_say(expert: Expert, family: str, segmentation: set[str]) -> bool:
    """Its family's nesting shapes the map, and a gate shapes the pass of all that share it."""
    return expert.family == family or bool(expert.recipe.gate and segmentation.intersection(expert.stacks_on))
