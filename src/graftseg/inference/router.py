"""Routing one scan before it is segmented. `refusal.py` explains a scan that no expert accepts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from graftseg.inference.orientation import AS_STORED, Reorientation, reoriented_samples
from graftseg.networks.cache import ModelCache
from graftseg.routing.features import ScanMetadata
from graftseg.routing.matching import Match, match_all, owners
from graftseg.runtime.errors import DataError
from graftseg.scans import Scan
from graftseg.store.records import Expert
from graftseg.transforms.padding import content_box
from graftseg.transforms.preprocessing import cropped, incompatibility


@dataclass(frozen=True)
class Route:
    """`owners` has the expert that segments each structure on the `frames`. It is empty if none accepts the scan.

    `matches` has every expert's distance from the frames, after `orientation` is applied to them.
    """

    frames: Sequence[Scan]
    owners: Mapping[str, Expert]
    matches: Sequence[Match] = ()
    orientation: Reorientation = AS_STORED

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
        """Return a sort key that puts accepted routes first, and then the nearest."""
        return not self.owners, min((match.ratio for match in self.matches), default=0)


@dataclass(frozen=True)
class Router:
    """Finds a scan's route among the model's experts. Given an `expert`, it only checks that this can read the scan."""

    cache: ModelCache
    expert: Expert | None = None

    def route(self, scan: Scan) -> Route:
        """Route a scan. If its fourth axis may be channels or time, take whichever is nearer to an expert."""
        candidates = [[scan], scan.frames()] if scan.may_be_time else [[scan]]
        route = min(map(self._route, candidates), key=Route.precedence)
        if self.expert and not route.owners:
            reason = incompatibility(scan, self.expert.plan.preprocessing)
            raise DataError(f"Expert '{self.expert.name}' cannot read this scan: {reason}.")
        if self.expert or (route.is_usual and (scan.is_2d or scan.native.has_position)):
            return route
        return self._unpadded(route) if scan.is_2d else self._reoriented(route)

    def _unpadded(self, route: Route) -> Route:
        """Route a 2D image without its padding, and take that route if it is nearer to an expert."""
        if not (box := content_box(route.frames[0], None, route.nearest.expert.plan.inference)):
            return route
        inner = self._route([cropped(frame, box) for frame in route.frames])
        return min(route, replace(inner, frames=route.frames), key=Route.precedence)

    def _reoriented(self, route: Route) -> Route:
        """Route a volume in other orientations. Take one in which it is a usual scan, and clearly nearer an expert."""
        scan, nearest = route.frames[0], route.nearest
        settings = nearest.expert.plan.inference.orientation
        if nearest.ratio > settings.most_distance:
            return route
        metadata = ScanMetadata.of(scan)
        samples = reoriented_samples(scan, nearest.expert, settings.routing_slices)
        ratios = {each: min(m.ratio for m in match_all(sample, self.cache, metadata)) for each, sample in samples}
        orientation = min(ratios, key=ratios.__getitem__)
        if orientation == AS_STORED:
            return route
        other = self._route([orientation.apply(frame) for frame in route.frames])
        is_better = other.is_usual and other.nearest.ratio < settings.nearer_share * nearest.ratio
        return replace(other, frames=route.frames, orientation=orientation) if is_better else route

    def _route(self, frames: Sequence[Scan]) -> Route:
        if self.expert is None:
            # Frames are alike and channels are not, so a series gets the largest distance of three frames.
            by_frame = (match_all(frames[index], self.cache) for index in {0, len(frames) // 2, len(frames) - 1})
            matches = [max(each, key=lambda match: match.ratio) for each in zip(*by_frame, strict=True)]
            return Route(frames, owners(matches), matches)
        structures = () if incompatibility(frames[0], self.expert.plan.preprocessing) else self.expert.structures
        return Route(frames, {structure.name: self.expert for structure in structures})
