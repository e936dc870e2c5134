"""From one scan to its result: route it, run the experts that are needed, and join their maps."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import numpy as np

from graftseg.inference.orientation import AS_STORED, Turn, best_oriented, turned_samples
from graftseg.inference.result import Result
from graftseg.inference.review import Review, reasons
from graftseg.inference.segmenting import Care
from graftseg.inference.shared_passes import Pass, passes
from graftseg.labels.hierarchy import ancestors
from graftseg.labels.names import name_key
from graftseg.networks.cache import Library
from graftseg.postprocessing.hosts import hosts_in_scan, without_lesions_of_absent_organs
from graftseg.postprocessing.joining import join
from graftseg.postprocessing.segmentation import Drawing, OwnMasks
from graftseg.routing.features import Traits
from graftseg.routing.router import Match, match_all, owners
from graftseg.runtime.errors import DataError, GraftsegError, is_out_of_memory
from graftseg.scans import Scan
from graftseg.scans.modality import looks_like_hounsfield
from graftseg.store.records import Expert, family_parents, organ_priors
from graftseg.transforms.padding import content_box, cropped
from graftseg.transforms.preprocessing import misfit

_SAMPLED_SLICES = 10
_CLEARLY_NEARER = 0.8
_FARTHEST_TURNED = 2.0  # no other orientation brings a scan in from further out


@dataclass(frozen=True)
class Route:
    """Who draws each structure, on which `frames`. No `owners`: no expert accepts the scan.

    The `matches` are those of the frames under `turn`.
    """

    frames: Sequence[Scan]
    owners: Mapping[str, Expert]
    matches: Sequence[Match] = ()
    turn: Turn = AS_STORED

    @property
    def is_usual(self) -> bool:
        return any(match.is_usual for match in self.matches if match.expert.family == self.family)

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
        if self.expert or (route.is_usual and (scan.is_picture or scan.native.is_placed)):
            return route
        return self._unpadded(route) if scan.is_picture else self._turned(route)

    def _unpadded(self, route: Route) -> Route:
        """The route of a 2D image without its padding, if that is nearer an expert."""
        if not (box := content_box(route.frames[0], None)):
            return route
        inner = self._route([cropped(frame, box) for frame in route.frames])
        return min(route, replace(inner, frames=route.frames), key=Route.precedence)

    def _turned(self, route: Route) -> Route:
        """The route in another orientation, if the scan is then an ordinary one, and clearly nearer an expert."""
        scan, nearest = route.frames[0], route.nearest
        if nearest.ratio > _FARTHEST_TURNED:
            return route
        traits = Traits.of(scan)
        samples = turned_samples(scan, nearest.expert, _SAMPLED_SLICES)
        ratios = {turn: min(m.ratio for m in match_all(sample, self.library, traits)) for turn, sample in samples}
        turn = min(ratios, key=ratios.__getitem__)
        if turn == AS_STORED:
            return route
        turned = replace(self._route([turn.apply(frame) for frame in route.frames]), frames=route.frames, turn=turn)
        return turned if turned.is_usual and turned.nearest.ratio < _CLEARLY_NEARER * nearest.ratio else route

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
        runs = [list(names) for _, names in groupby(owned, lambda name: owned[name].name)]
        try:
            turn, frames = self._draw(owned, route, parents)
            hosts = hosts_in_scan(_own_masks(frames, parents), family)
            frames = [without_lesions_of_absent_organs(drawn, parents, hosts) for drawn in frames]
            maps = [join([drawn[own[0]] for own in runs], runs, values, parents, hosts) for drawn in frames]
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise DataError(f"A scan of {scan.geometry} does not fit in memory here. Crop or split it.") from error
        return Result(
            "ok",
            scan,
            maps[0] if len(maps) == 1 else np.stack(maps),
            tuple(dict.fromkeys(expert.name for expert in owned.values())),
            dict(sorted((value, name) for name, value in values.items())),
            {inner: outer for inner in values if (outer := _around(inner, values, parents))},
            distances,
            hosts={inner: outers for inner, outers in hosts.items() if inner in values and values.keys() & outers},
            own_masks=replace(_own_masks(frames, parents), hosts=hosts),
            review=_review(route, turn, owned, frames),
        )

    def _draw(
        self, owned: Mapping[str, Expert], route: Route, parents: Mapping[str, str]
    ) -> tuple[Turn, list[dict[str, Drawing]]]:
        """The orientation that the anatomy shows and, for each frame, the drawing that holds each structure."""
        serving = {expert.name for expert in route.owners.values()}
        # A replacement has no say on the scans that it leaves to others.
        present = [expert for expert in self.candidates if not expert.replaces or expert.name in serving]
        needed = passes(list({expert.name: expert for expert in owned.values()}.values()), present)

        def draw(one: Pass, scan: Scan, is_rough: bool = False) -> Drawing:
            return one.draw(scan, route.owners, parents, self.library, Care(is_rough=True) if is_rough else self.care)

        judge = next((one for one in needed if organ_priors(one.members[0].heads, parents)), needed[0])
        turn, first = best_oriented(route.frames[0], route.turn, judge.members[0], partial(draw, judge))
        frames: list[dict[str, Drawing]] = []
        for frame in route.frames:
            turned = turn.apply(frame)
            drawings: dict[str, Drawing] = {}
            for one in needed:
                drawing = first if one is judge and not frames else draw(one, turned)
                drawing = drawing if turn == AS_STORED else drawing.moved(turn.undo)
                drawings |= {member.name: drawing for member in one.members}
            frames.append({name: drawings[expert.name] for name, expert in owned.items()})
        return turn, frames


def _own_masks(frames: Sequence[Mapping[str, Drawing]], parents: Mapping[str, str]) -> OwnMasks:
    return OwnMasks({name: [drawn[name] for drawn in frames] for name in frames[0]}, parents)


def _review(
    route: Route, turn: Turn, owned: Mapping[str, Expert], frames: Sequence[Mapping[str, Drawing]]
) -> tuple[Review, ...]:
    found = [Review(reason="reoriented")] * (turn != AS_STORED)
    if route.matches:
        is_unusual = not route.is_usual and turn == route.turn
    else:  # an expert was chosen, so only the modality is known
        is_hounsfield = Traits.of(route.frames[0]).hounsfield
        is_unusual = any(expert.acceptance.hounsfield not in (None, is_hounsfield) for expert in owned.values())
    found += [Review(reason="unusual_scan")] * is_unusual
    for name, expert in owned.items():
        found += [Review(structure=name, reason=r) for frame in frames for r in reasons(name, expert, frame[name])]
    return tuple(dict.fromkeys(found))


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
    scan, readers = route.frames[0], [match.expert for match in route.matches if match.distance]
    hints = []
    if (ct := next((e for e in readers if e.acceptance.hounsfield), None)) and not looks_like_hounsfield(
        scan.pixels[0]
    ):
        hints.append(
            f"Its values, from {scan.pixels[0].min():g} to {scan.pixels[0].max():g}, are not Hounsfield units (HU), "
            f"which family '{ct.family}' needs. If it is a CT, export it again in HU, with its slope and intercept."
        )
    if not (scan.is_picture or scan.native.is_placed):
        hints.append("It has no orientation of its own: for an array, give `affine` in place of `spacing_mm`.")
    return " ".join(
        [
            f"Unlike every scan that this model has learned. The nearest family is '{expert.family}', at "
            f"{nearest.ratio:.2f} times the distance that it accepts.",
            *hints,
            f"To use it anyway: --expert {expert.name}",
        ]
    )
