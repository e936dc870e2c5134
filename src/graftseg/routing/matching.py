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
    """A scan's distance from one expert. It is None if the expert cannot read the scan."""

    expert: Expert
    distance: Distance | None

    @property
    def ratio(self) -> float:
        """The distance, as a multiple of the largest that the expert accepts."""
        return self.distance.ratio if self.distance else math.inf

    @property
    def accepts(self) -> bool:
        return self.ratio <= 1

    @property
    def is_usual(self) -> bool:
        return self.ratio <= self.expert.acceptance.usual

    def is_nearer_than(self, other: Match, margin: float) -> bool:
        """Return whether this expert accepts the scan and, if the other does too, is nearer by the factor `margin`."""
        if not (self.distance and self.accepts):
            return False
        return not (other.distance and other.accepts) or self.distance.relative_to(other.distance) * margin <= 1


def match_all(scan: Scan, cache: ModelCache, metadata: ScanMetadata | None = None) -> list[Match]:
    """Return the scan's match with every expert, oldest first. Experts with one encoder share one pass through it.

    `metadata` are those of the whole scan, if `scan` is only a sample of its slices.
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
    """Return the match whose family takes the scan. A later expert has to be nearer by its margin."""
    nearest = None
    for match in (match for match in matches if match.accepts):
        margin = match.expert.acceptance.margin
        if nearest is None or (margin is not None and match.is_nearer_than(nearest, margin)):
            nearest = match
    return nearest


def owners(matches: Sequence[Match]) -> Mapping[str, Expert]:
    """Return the expert of each structure, in the order in which they claim voxels. It is empty for a refused scan."""
    nearest = nearest_to_accept(matches)
    if nearest is None:
        return {}
    family = [match for match in matches if match.expert.family == nearest.expert.family]
    owner: dict[str, Match] = {}
    for match in (next(match for match in family if match.accepts), *family):
        for structure in match.expert.structures:
            current = owner.setdefault(structure.name, match)
            is_vacant = structure.name not in current.expert.learned
            if structure.name in match.expert.learned and (is_vacant or _takes_over(match, current, family)):
                owner[structure.name] = match
    return {name: match.expert for name, match in owner.items()}


def _takes_over(match: Match, current: Match, family: Sequence[Match]) -> bool:
    """Return whether a later expert takes a structure from its current owner, in the same line of replacements."""
    expert = match.expert
    replaces = {each.expert.name: each.expert.replaces for each in family if each.expert.replaces}
    newer, older = ([each.name, *ancestors(each.name, replaces)] for each in (expert, current.expert))
    if len(newer) == 1 or newer[-1] != older[-1] or expert.name in older:
        return False
    successors = {each.expert.name for each in family if each.expert.succeeds}
    below_fork = [name for name in older if name not in newer]
    succeeds = expert.succeeds and expert.replaces in older and successors.issuperset(below_fork)
    return succeeds or match.is_nearer_than(current, expert.takeover_margin)
