"""How a new expert's scans compare with earlier experts', judged by their supports since the old scans are gone."""

import math
from collections.abc import Sequence
from statistics import median

from graftseg.config.preprocessing import Preprocessing
from graftseg.networks.cache import ModelCache
from graftseg.routing.supports import Distance, Supports, supports_of
from graftseg.transforms.preprocessing import reads_alike

_SAFETY = 1.02
_AS_NEAR = 1.05
_ALIKE, _ALIKE_FOR_ONE_PATIENT = 1.15, 0.5


def margin_for(new: Supports, preprocessing: Preprocessing, family: str, cache: ModelCache) -> float | None:
    """By what factor the new expert must be nearer than one of another family, so that it takes none of their scans.

    None if that cannot be told. It then takes only the scans that no earlier expert accepts.
    """
    margin = 1.0
    for expert in cache.model.experts:
        if expert.family != family and reads_alike(expert.plan.preprocessing, preprocessing):
            old = supports_of(expert, cache)
            if not (distances := old.distances_from(new)):
                return None
            needed = (_SAFETY * own.relative_to(other) for own, other in zip(old.left_out(), distances, strict=False))
            margin = max([margin, *needed])
    return round(margin, 3)


def is_same_source(new: Supports, old: Supports, is_accepted: bool) -> bool:
    """Whether a replacement's scans are like those of its expert, and not another hospital's.

    They are if the new scans cover the old ones, or if each set lies about as near to the other as to itself. Where
    one patient or another feature allows no such comparison, it counts that the old expert `is_accepted` them.
    """
    old_from_new, new_from_old = old.distances_from(new), new.distances_from(old)
    if not old_from_new:
        return is_accepted
    is_pooled = math.isnan(old_from_new[0].own) or new.method != old.method

    def typical(distances: Sequence[Distance]) -> float:
        return median(each.pooled if is_pooled else each.own for each in distances)

    def is_as_near(scans: Supports, to: Supports, distances: Sequence[Distance]) -> bool:
        own = to.left_out()
        return not own or typical(distances) <= typical(own) * (
            _ALIKE + _ALIKE_FOR_ONE_PATIENT / math.sqrt(min(scans.patients, to.patients))
        )

    if old.patients > 1 and typical(old_from_new) <= _AS_NEAR * typical(old.left_out()):
        return True
    return is_accepted and is_as_near(old, new, old_from_new) and is_as_near(new, old, new_from_old)
