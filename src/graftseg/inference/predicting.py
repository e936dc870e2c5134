"""From one scan to its result: route it, run the experts that are needed, and join their maps."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch

from graftseg.datasets import name_key
from graftseg.errors import DataError, GraftsegError
from graftseg.inference.hosts import hosts_in_scan
from graftseg.inference.joining import join
from graftseg.inference.library import Library
from graftseg.inference.nesting import ancestors
from graftseg.inference.passes import passes
from graftseg.inference.result import Result
from graftseg.inference.routing import Match, match_all, owners
from graftseg.inference.sweep.drawing import Drawing, OwnMasks
from graftseg.inference.sweep.segmenting import Care
from graftseg.inference.sweep.slicing import misfit
from graftseg.scans import Scan
from graftseg.store.records import Expert, family_parents


@dataclass(frozen=True)
class Route:
    """Who draws each structure, on which `frames`. No `owners`: no expert accepts the scan."""

    frames: Sequence[Scan]
    owners: Mapping[str, Expert]
    matches: Sequence[Match] = ()

    @property
    def nearest(self) -> Match:
        return min(self.matches, key=lambda match: match.ratio)

    @property
    def family(self) -> str:
        """The family that takes the scan or, failing that, the nearest."""
        return (next(iter(self.owners.values())) if self.owners else self.nearest.expert).family

    def precedence(self) -> tuple[bool, float]:
        return not self.owners, min((match.ratio for match in self.matches), default=0)


class Predictor:
    """`expert` bypasses the router. `structures` limits the map, and so the experts that run."""

    def __init__(
        self,
        library: Library,
        expert: str | None = None,
        structures: Sequence[str] | None = None,
        quality: str = "fast",
        probabilities: bool = False,
    ) -> None:
        if quality not in ("fast", "best"):
            raise GraftsegError(f"--quality is '{quality}'. Give fast or best.")
        self.library, self.care = library, Care(quality == "best", probabilities)
        model = library.model
        if not model.experts:
            raise GraftsegError(f"{model.folder} has no expert yet. `graftseg learn` adds one.")
        self.expert = None if expert is None else model.expert(expert)
        self.candidates = (self.expert,) if self.expert else model.experts
        known = {name_key(s.name): s.name for each in self.candidates for s in each.structures}
        if unknown := [name for name in structures or () if name_key(name) not in known]:
            raise GraftsegError(
                f"No structure '{unknown[0]}' in {expert or model.folder}. It has: {', '.join(known.values())}."
            )
        self.wanted = {name_key(name) for name in structures} if structures else set(known)

    def route(self, scan: Scan) -> Route:
        """A fourth axis may be channels or time. The reading that lies nearer to an expert is taken."""
        readings = [[scan], scan.frames()] if scan.may_be_time else [[scan]]
        route = min(map(self._route, readings), key=Route.precedence)
        if self.expert and not route.owners:
            raise DataError(
                f"Expert '{self.expert.name}' cannot read this scan: {misfit(scan, self.expert.plan.view)}."
            )
        return route

    def _route(self, frames: Sequence[Scan]) -> Route:
        if self.expert is None:
            # Frames are alike and channels are not, so a series is judged by the worst of a few.
            judged = (match_all(frames[index], self.library) for index in {0, len(frames) // 2, len(frames) - 1})
            matches = [max(each, key=lambda match: match.ratio) for each in zip(*judged, strict=True)]
            return Route(frames, owners(matches), matches)
        structures = () if misfit(frames[0], self.expert.plan.view) else self.expert.structures
        return Route(frames, {structure.name: self.expert for structure in structures})

    def predict(self, scan: Scan) -> Result:
        route = self.route(scan)
        distances = {m.expert.name: round(m.ratio, 3) for m in route.matches if m.distance}
        if not route.owners:
            return Result("unrecognized", scan, distances=distances, message=_refusal(route))
        owned = {name: expert for name, expert in route.owners.items() if name_key(name) in self.wanted}
        if not owned:
            raise DataError(f"This scan belongs to family '{route.family}', which has none of those structures.")
        values = {name: next(s.value for s in e.structures if s.name == name) for name, e in owned.items()}
        family = [self.expert] if self.expert else self.library.model.family(route.family)
        parents = family_parents(family)
        # Structures claim voxels in the order in which the family came by them, whoever draws them now.
        runs = [(expert, list(names)) for expert, names in groupby(owned, lambda name: owned[name].name)]
        try:
            frames = [self._draw(frame, owned, route, parents) for frame in route.frames]
            masks = OwnMasks({name: [drawn[e.name] for drawn in frames] for name, e in owned.items()}, parents)
            hosts = hosts_in_scan(masks, family)
            maps = [
                join([drawn[e] for e, _ in runs], [own for _, own in runs], values, parents, hosts) for drawn in frames
            ]
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise DataError(f"A scan of {scan.geometry} does not fit in memory here. Crop or split it.") from error
        return Result(
            "ok",
            scan,
            maps[0] if len(maps) == 1 else np.stack(maps),
            tuple(dict(runs)),
            dict(sorted((value, name) for name, value in values.items())),
            {inner: outer for inner in values if (outer := _around(inner, values, parents))},
            distances,
            hosts={inner: outers for inner, outers in hosts.items() if inner in values and values.keys() & outers},
            own_masks=masks,
        )

    def _draw(
        self, scan: Scan, owned: Mapping[str, Expert], route: Route, parents: Mapping[str, str]
    ) -> dict[str, Drawing]:
        """By the name of each expert that is needed."""
        serving = {expert.name for expert in route.owners.values()}
        # A replacement has no say on the scans that it leaves to others.
        present = [expert for expert in self.candidates if not expert.replaces or expert.name in serving]
        drawings: dict[str, Drawing] = {}
        for each in passes(list({expert.name: expert for expert in owned.values()}.values()), present):
            drawing = each.draw(scan, route.owners, parents, self.library, self.care)
            drawings |= {member.name: drawing for member in each.members}
        return drawings


def _around(name: str, shown: Container[str], parents: Mapping[str, str]) -> str | None:
    return next((outer for outer in ancestors(name, parents) if outer in shown), None)


def _refusal(route: Route) -> str:
    nearest = route.nearest
    expert = nearest.expert
    if reason := misfit(route.frames[0], expert.plan.view):
        return (
            f"No expert can read this scan, even with --expert. The nearest family is '{expert.family}', "
            f"and {reason}. Learn scans of this kind first."
        )
    return (
        f"Unlike every scan that this model has learned. The nearest family is '{expert.family}', at "
        f"{nearest.ratio:.2f} times the distance that it accepts. To use it anyway: --expert {expert.name}"
    )
