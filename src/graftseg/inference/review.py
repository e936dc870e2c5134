"""Why a mask should be looked at before it is used."""

import math
from collections.abc import Iterator
from typing import Literal

from graftseg.config.base import Frozen
from graftseg.postprocessing.plausibility import anatomical_fit, place_fits
from graftseg.postprocessing.segmentation import Segmentation
from graftseg.store.records import Expert, organ_priors

Reason = Literal["truncated", "implausible", "unusual_scan", "reoriented", "low_quality", "edited"]


class Review(Frozen):
    """One doubt about a mask. `structure` is None where the doubt is about the whole scan."""

    structure: str | None = None
    reason: Reason


_RARE_SIZE = 3.5  # standard deviations


_RARE_PLACE = 0.02


_POOR_FIT = 0.35


_ALWAYS_PRESENT = 0.99


def reasons(name: str, expert: Expert, segmentation: Segmentation) -> Iterator[Reason]:
    """For one of the expert's structures in one frame."""
    if name in expert.doubtful or (expert.adaptation and name in expert.adaptation.doubtful):
        yield "low_quality"
    lengths = expert.acceptance.sizes_mm.get("length")
    usual_mm = math.sqrt(lengths.low * lengths.high) if lengths else None
    organs, measurements = organ_priors(expert.heads, expert.parents), segmentation.measurements
    measurement = measurements.get(name) or segmentation.removed.get(name)
    if measurement and measurement.is_truncated(usual_mm):
        yield "truncated"
    elif name in organs and name not in segmentation.removed:
        # In a part of a scan, organs are missing or small for a good reason.
        is_part = any(measurements[each].is_truncated(usual_mm) for each in organs if each in measurements)
        if measurement is None:
            is_odd = not is_part and bool(measurements) and organs[name].presence > _ALWAYS_PRESENT
        else:
            is_small = measurement.size_score < -_RARE_SIZE and not measurement.touches.any()
            is_misplaced = not is_part and place_fits(measurements, organs)[name] < _RARE_PLACE
            is_lost = not (is_part or measurement.is_confident) and anatomical_fit(measurements, organs) < _POOR_FIT
            is_odd = is_small or measurement.size_score > _RARE_SIZE or is_misplaced or is_lost
        if is_odd:
            yield "implausible"
