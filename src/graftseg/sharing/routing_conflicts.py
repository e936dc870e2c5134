"""Estimating whether an older family would take an imported expert's scans, from the expert's support features."""

import math
from collections.abc import Sequence
from statistics import fmean

from graftseg.labels.names import name_key
from graftseg.networks.cache import ModelCache
from graftseg.routing.supports import supports_of
from graftseg.sharing.card import modality
from graftseg.store.records import Expert, structure_names
from graftseg.transforms.preprocessing import reads_same_scans

_MIN_REPORTED_SHARE = 0.1


def conflict_notes(expert: Expert, cache: ModelCache) -> list[str]:
    """Return a warning for each older family that would accept the expert's scans.

    Where the two are routed by different features, the warning says only that it might.
    """
    found: dict[str, tuple[float, str]] = {}
    for older in cache.model.experts:
        if older.family == expert.family or not reads_same_scans(older.plan.preprocessing, expert.plan.preprocessing):
            continue
        share = _accepted_share(expert, older, cache)
        if share is None and modality(older) == modality(expert):
            found.setdefault(older.family, (0, "may accept some of its scans"))
        elif share and share >= _MIN_REPORTED_SHARE:
            conflict = share, f"would accept about {share:.0%} of its scans"
            found[older.family] = max(conflict, found.get(older.family, conflict))
    return [_warning(expert, cache.model.family(family), conflict) for family, (_, conflict) in found.items()]


def _warning(expert: Expert, family: Sequence[Expert], conflict: str) -> str:
    known = set(map(name_key, structure_names(family)))
    remedy = (
        "forget that family's experts, which have all of its structures"
        if all(name_key(structure.name) in known for structure in expert.structures)
        else f"forget it, and import it with --extends {family[0].name} to add its structures to that family's maps"
    )
    return (
        f"Family '{family[0].family}' is older, and {conflict}. Those stay with that family. "
        f"To run '{expert.name}' on them, predict with --expert {expert.name}. Or {remedy}."
    )


def _accepted_share(expert: Expert, older: Expert, cache: ModelCache) -> float | None:
    """Return the share of the expert's supports that `older` accepts, or None if their features are not comparable."""
    distances = supports_of(expert, cache).distances_from(supports_of(older, cache))
    if not distances or math.isnan(distances[0].own):
        return None
    return fmean(distance.ratio <= 1 for distance in distances)
