"""A scan's result at each step of the model's growth: from its first expert alone, its first two, and so on."""

import copy
from collections.abc import Hashable, Iterator
from dataclasses import replace

from graftseg.inference.predictor import Predictor, Route
from graftseg.networks.cache import Library
from graftseg.routing.router import owners
from graftseg.scans import Scan
from graftseg.store.records import Expert


class Routed(Predictor):
    """The model's first `count` experts, for the one scan that took this `route` through all of them.

    An expert's verdict depends on no other, so the scan need not be routed again.
    """

    def __init__(self, library: Library, route: Route, count: int, probabilities: bool = False) -> None:
        cut, model = copy.copy(library), library.model  # the copy shares the loaded networks
        manifest = model.manifest.model_copy(update={"experts": model.manifest.experts[:count]})
        cut.model = replace(model, manifest=manifest, experts=model.experts[:count])
        super().__init__(cut, probabilities=probabilities)
        self._taken = replace(route, owners=owners(route.matches[:count]), matches=route.matches[:count])

    def route(self, scan: Scan) -> Route:
        return self._taken

    @property
    def influences(self) -> Hashable:
        """Equal for two steps whose masks cannot differ, and None for one that refuses the scan."""
        route = self._taken
        if not route.owners:
            return None
        drawing = {expert.name for expert in route.owners.values()}
        return tuple(expert.name for expert in self.candidates if _has_a_say(expert, route.family, drawing))


def steps(library: Library, route: Route) -> Iterator[Routed]:
    return (Routed(library, route, count + 1) for count in range(len(library.model.experts)))


def _has_a_say(expert: Expert, family: str, drawing: set[str]) -> bool:
    """Its family's nesting shapes the map, and a gate shapes the pass of all that share it."""
    return expert.family == family or bool(expert.recipe.gate and drawing.intersection(expert.stacks_on))
