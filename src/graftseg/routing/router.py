"""Which family takes a scan, and which of its experts segments each structure.

An expert's distance from a scan depends on that expert alone. The nearest family that accepts a scan takes it.
Within the family, older experts keep their structures, except where a replacement takes them over.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from graftseg.labels.hierarchy import ancestors
from graftseg.networks.cache import ModelCache
from graftseg.routing.features import Features, ScanMetadata, encode, thumbnails
from graftseg.routing.supports import Distance, supports_of
from graftseg.scans import Scan
from graftseg.store.records import Expert
from graftseg.transforms.preprocessing import incompatibility


@dataclass(frozen=True)
class Match:
    """A scan's distance from one expert: None where the expert cannot read it."""

    expert: Expert
    distance: Distance | None

    @property
    def ratio(self) -> float:
        return self.distance.ratio if self.distance else math.inf

    @property
    def accepts(self) -> bool:
        return self.ratio <= 1

    @property
    def is_usual(self) -> bool:
        return self.ratio <= self.expert.acceptance.usual

    def is_nearer_than(self, other: Match, margin: float) -> bool:
        """Whether this expert accepts the scan, and is nearer than any other that does by the factor `margin`."""
        if not (self.distance and self.accepts):
            return False
        return not (other.distance and other.accepts) or self.distance.relative_to(other.distance) * margin <= 1


def match_all(scan: Scan, cache: ModelCache, metadata: ScanMetadata | None = None) -> list[Match]:
    """The scan's match with every expert, oldest first. Experts with one encoder share one pass through it.

    `metadata` are those of the whole scan, where this is a sample of its slices.
    """
    metadata, images = metadata or ScanMetadata.of(scan), functools.cache(lambda: thumbnails(scan))
    features: dict[object, Features] = {}
    matches = []
    for expert in cache.model.experts:
        if incompatibility(scan, expert.plan.preprocessing):
            matches.append(Match(expert, None))
            continue
        acceptance, method = expert.acceptance, expert.recipe.router.method
        key = acceptance.encoder, acceptance.pooled_block, method == "nearest"
        if key not in features:
            features[key] = encode(images(), cache.encoder(acceptance.encoder), method, acceptance.pooled_block)
        matches.append(Match(expert, supports_of(expert, cache).distance(features[key], metadata)))
    return matches


def nearest_to_accept(matches: Sequence[Match]) -> Match | None:
    """The expert whose family takes the scan. A later one has to be nearer than an earlier one by its margin."""
    nearest = None
    for match in (match for match in matches if match.accepts):
        margin = match.expert.acceptance.margin
        if nearest is None or (margin is not None and match.is_nearer_than(nearest, margin)):
            nearest = match
    return nearest


def owners(matches: Sequence[Match]) -> Mapping[str, Expert]:
    """The expert that segments each structure, in the order in which they claim voxels. Empty if none accepts."""
    nearest = nearest_to_accept(matches)
    if nearest is None:
        return {}
    family = [match for match in matches if match.expert.family == nearest.expert.family]
    owner: dict[str, Match] = {}
    for match in (next(match for match in family if match.accepts), *family):
        for structure in match.expert.structures:
            held = owner.setdefault(structure.name, match)
            is_vacant = structure.name not in held.expert.learned
            if structure.name in match.expert.learned and (is_vacant or _takes_over(match, held, family)):
                owner[structure.name] = match
    return {name: match.expert for name, match in owner.items()}


def _takes_over(match: Match, held: Match, family: Sequence[Match]) -> bool:
    expert = match.expert
    replaces = {member.expert.name: member.expert.replaces for member in family if member.expert.replaces}
    newer, older = ([each.name, *ancestors(each.name, replaces)] for each in (expert, held.expert))
    if len(newer) == 1 or newer[-1] != older[-1] or expert.name in older:
        return False
    successors = {member.expert.name for member in family if member.expert.succeeds}
    below_fork = [name for name in older if name not in newer]
    succeeds = expert.succeeds and expert.replaces in older and successors.issuperset(below_fork)
    return succeeds or match.is_nearer_than(held, expert.takeover_margin)
