"""The reasons why a mask should be reviewed before it is used."""

import math
from collections.abc import Iterator
from typing import Literal

from graftseg.config.base import Frozen
from graftseg.postprocessing.plausibility import anatomical_fit, position_fits
from graftseg.postprocessing.segmentation import Segmentation
from graftseg.store.records import Expert, organ_priors

Reason = Literal["truncated", "implausible", "unusual_scan", "reoriented", "low_quality", "edited"]


class Review(Frozen):
    """One reason to review a mask. `structure` is None if the reason concerns the whole scan."""

    structure: str | None = None
    reason: Reason


def review_reasons(name: str, expert: Expert, segmentation: Segmentation) -> Iterator[Reason]:
    """Yield the reasons to review one of the expert's structures in one frame."""
    if name in expert.doubtful or (expert.adaptation and name in expert.adaptation.doubtful):
        yield "low_quality"
    settings, lengths = expert.plan.postprocessing.review, expert.acceptance.sizes_mm.get("length")
    usual_mm = math.sqrt(lengths.low * lengths.high) if lengths else None
    organs, measurements = organ_priors(expert.heads, expert.parents), segmentation.measurements
    measurement = measurements.get(name) or segmentation.removed.get(name)
    if measurement and measurement.is_truncated(usual_mm):
        yield "truncated"
    elif name in organs and name not in segmentation.removed:
        # In a part of a scan, organs are missing or small for a good reason.
        is_partial = any(measurements[each].is_truncated(usual_mm) for each in organs if each in measurements)
        if measurement is None:
            is_expected = organs[name].presence > settings.expected_presence
            is_implausible = is_expected and not is_partial and bool(measurements)
        else:
            is_small = measurement.size_score < -settings.size_deviations and not measurement.touches.any()
            is_large = measurement.size_score > settings.size_deviations
            is_misplaced = not is_partial and position_fits(measurements, organs)[name] < settings.least_position_fit
            is_uncertain = not (is_partial or measurement.is_confident)
            fits_poorly = is_uncertain and anatomical_fit(measurements, organs) < settings.least_anatomical_fit
            is_implausible = is_small or is_large or is_misplaced or fits_poorly
        if is_implausible:
            yield "implausible"
