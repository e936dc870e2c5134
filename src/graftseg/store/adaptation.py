"""The stored estimates of how well an adaptation worked. They are made without labels."""

from statistics import fmean
from typing import Annotated, Literal

from pydantic import Field

from graftseg.config.base import Frozen, stored_as

_MIN_AGREEMENT = 0.89
_MIN_QUALITY = 0.6


class QualityEstimates(Frozen):
    """The quality estimates for one structure. Each runs from 0 to 1, and higher is better."""

    model_config = stored_as(prototype_similarity="likeness")

    agreement: float
    """The Dice between the masks of a scan and of an augmented copy."""
    confidence: float
    """The mean probability within the mask."""
    plausibility: float | None
    """How well the size, position and shape fit the structure's prior. It is None without a prior."""
    prototype_similarity: float | None
    """The cosine between the structure's prototypes in the target and in the source. It is None without them."""

    @property
    def quality(self) -> float:
        return self.agreement * self.confidence * (1 if self.plausibility is None else self.plausibility)

    @property
    def is_plausible(self) -> bool:
        """Whether the estimates pass. That needs a prior, or a network that is consistently wrong would pass too."""
        return self.plausibility is not None and self.agreement >= _MIN_AGREEMENT and self.quality >= _MIN_QUALITY


class Adaptation(Frozen):
    """The summary of an adaptation, which is stored with its expert."""

    model_config = stored_as(estimates="signs", assessed_cases="judged_cases")

    started_from: str | None
    """The expert that gave the initial weights, if any."""
    had_source: bool
    target_cases: int
    assessed_cases: int
    """The number of target cases over which the estimates are averaged."""
    estimates: Annotated[dict[str, QualityEstimates], Field(min_length=1)]
    """The estimates for each structure that was found or expected."""
    verdict: Literal["plausible", "doubtful"]

    @property
    def doubtful(self) -> tuple[str, ...]:
        """The structures whose estimates do not pass."""
        return tuple(name for name, each in self.estimates.items() if not each.is_plausible)

    @property
    def quality(self) -> float:
        return fmean(each.quality for each in self.estimates.values())
