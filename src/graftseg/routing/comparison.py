"""Comparing a new expert's scans with earlier experts' scans. Their supports stand in, since those scans are gone."""

import math
from collections.abc import Sequence
from statistics import median

from graftseg.config.preprocessing import Preprocessing
from graftseg.networks.cache import ModelCache
from graftseg.routing.supports import Distance, Supports, supports_of
from graftseg.transforms.preprocessing import reads_same_scans

_SLACK_FOR_ONE_PATIENT = 0.5  # it shrinks with the square root of the number of patients


def margin_for(new: Supports, preprocessing: Preprocessing, family: str, cache: ModelCache) -> float | None:
    """Return the factor by which the new expert must be nearer than another family's, to take none of their scans.

    Returns None if their features cannot be compared. It then takes only the scans that no earlier expert accepts.
    """
    margin = 1.0
    for expert in cache.model.experts:
        if expert.family != family and reads_same_scans(expert.plan.preprocessing, preprocessing):
            old = supports_of(expert, cache)
            if not (distances := old.distances_from(new)):
                return None
            for own, other in zip(old.left_out(), distances, strict=False):
                margin = max(margin, new.settings.safety_margin * own.relative_to(other))
    return round(margin, 3)


def is_same_source(new: Supports, old: Supports, is_accepted: bool) -> bool:
    """Return whether a replacement's scans are like those of its expert, and not another hospital's.

    They are alike if the new scans cover the old ones, or if the old expert accepts them and each set lies about as
    near to the other as to itself. Where a single patient or another feature allows no comparison, `is_accepted`
    decides.
    """
    old_from_new, new_from_old = old.distances_from(new), new.distances_from(old)
    if not old_from_new:
        return is_accepted
    is_pooled = math.isnan(old_from_new[0].own) or new.settings.method != old.settings.method

    def typical(distances: Sequence[Distance]) -> float:
        return median(each.pooled if is_pooled else each.own for each in distances)

    factor = new.settings.same_source_factor + _SLACK_FOR_ONE_PATIENT / math.sqrt(min(new.patients, old.patients))
    old_own, new_own = old.left_out(), new.left_out()

    if old_own and typical(old_from_new) <= new.settings.covering_factor * typical(old_own):
        return True
    pairs = (old_from_new, new_own), (new_from_old, old_own)
    return is_accepted and all(typical(across) <= typical(own) * factor for across, own in pairs if own)
