"""Routing one scan before it is segmented, and refusing a scan that no expert accepts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from graftseg.inference.orientation import AS_STORED, Reorientation, reoriented_samples
from graftseg.networks.cache import ModelCache
from graftseg.routing.features import ScanMetadata
from graftseg.routing.router import Match, match_all, owners
from graftseg.runtime.errors import DataError
from graftseg.scans import Scan
from graftseg.scans.modality import looks_like_hounsfield
from graftseg.store.records import Expert
from graftseg.transforms.padding import content_box
from graftseg.transforms.preprocessing import cropped, incompatibility

_SAMPLED_SLICES = 10


_CLEARLY_NEARER = 0.8


_FARTHEST_TURNED = 2.0  # no other orientation brings a scan in from further out


@dataclass(frozen=True)
class Route:
    """Who draws each structure, on which `frames`. No `owners`: no expert accepts the scan.

    The `matches` are those of the frames under `orientation`.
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
        return not self.owners, min((match.ratio for match in self.matches), default=0)


@dataclass(frozen=True)
class Router:
    """Finds a scan's route among the model's experts. Given an `expert`, it only checks that this can read the scan."""

    cache: ModelCache
    expert: Expert | None = None

    def route(self, scan: Scan) -> Route:
        """A fourth axis may be channels or time. The reading that lies nearer to an expert is taken."""
        readings = [[scan], scan.frames()] if scan.may_be_time else [[scan]]
        route = min(map(self._route, readings), key=Route.precedence)
        if self.expert and not route.owners:
            raise DataError(
                f"Expert '{self.expert.name}' cannot read this scan: {incompatibility(scan, self.expert.plan.preprocessing)}."
            )
        if self.expert or (route.is_usual and (scan.is_2d or scan.native.is_placed)):
            return route
        return self._unpadded(route) if scan.is_2d else self._reoriented(route)

    def _unpadded(self, route: Route) -> Route:
        """The route of a 2D image without its padding, if that is nearer an expert."""
        if not (box := content_box(route.frames[0], None)):
            return route
        inner = self._route([cropped(frame, box) for frame in route.frames])
        return min(route, replace(inner, frames=route.frames), key=Route.precedence)

    def _reoriented(self, route: Route) -> Route:
        """The route in another orientation, if the scan is then an ordinary one, and clearly nearer an expert."""
        scan, nearest = route.frames[0], route.nearest
        if nearest.ratio > _FARTHEST_TURNED:
            return route
        metadata = ScanMetadata.of(scan)
        samples = reoriented_samples(scan, nearest.expert, _SAMPLED_SLICES)
        ratios = {
            orientation: min(m.ratio for m in match_all(sample, self.cache, metadata))
            for orientation, sample in samples
        }
        orientation = min(ratios, key=ratios.__getitem__)
        if orientation == AS_STORED:
            return route
        reoriented = replace(
            self._route([orientation.apply(frame) for frame in route.frames]),
            frames=route.frames,
            orientation=orientation,
        )
        return (
            reoriented if reoriented.is_usual and reoriented.nearest.ratio < _CLEARLY_NEARER * nearest.ratio else route
        )

    def _route(self, frames: Sequence[Scan]) -> Route:
        if self.expert is None:
            # Frames are alike and channels are not, so a series is judged by the worst of a few.
            judged = (match_all(frames[index], self.cache) for index in {0, len(frames) // 2, len(frames) - 1})
            matches = [max(each, key=lambda match: match.ratio) for each in zip(*judged, strict=True)]
            return Route(frames, owners(matches), matches)
        structures = () if incompatibility(frames[0], self.expert.plan.preprocessing) else self.expert.structures
        return Route(frames, {structure.name: self.expert for structure in structures})


def refusal_message(route: Route) -> str:
    """Explain why no expert accepts the scan, and what the user can do."""
    nearest = route.nearest
    expert = nearest.expert
    if reason := incompatibility(route.frames[0], expert.plan.preprocessing):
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
    if not (scan.is_2d or scan.native.is_placed):
        hints.append("It has no orientation of its own: for an array, give `affine` in place of `spacing_mm`.")
    return " ".join(
        [
            f"Unlike every scan that this model has learned. The nearest family is '{expert.family}', at "
            f"{nearest.ratio:.2f} times the distance that it accepts.",
            *hints,
            f"To use it anyway: --expert {expert.name}",
        ]
    )
