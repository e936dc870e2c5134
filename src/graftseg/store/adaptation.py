"""How well an adaptation seems to have worked, judged without labels."""

from statistics import fmean
from typing import Annotated, Literal

from pydantic import Field

from graftseg.config.base import Frozen, stored_as

_AGREES, _PLAUSIBLE = 0.89, 0.6


class QualityEstimates(Frozen):
    """Of one structure, from 0 to 1, and higher is better.

    `agreement` is the Dice between its masks of a scan and of a changed copy, and `confidence` its mean chance.
    `plausibility` is how well its size, place and shape fit its prior. `prototype_similarity` is the cosine between its
    prototype and the source's. Those two are None without a prior or a prototype.
    """

    model_config = stored_as(prototype_similarity="likeness")

    agreement: float
    confidence: float
    plausibility: float | None
    prototype_similarity: float | None

    @property
    def quality(self) -> float:
        return self.agreement * self.confidence * (1 if self.plausibility is None else self.plausibility)

    @property
    def is_plausible(self) -> bool:
        """Without a prior, a network that is consistently wrong would pass, so none does."""
        return self.plausibility is not None and self.agreement >= _AGREES and self.quality >= _PLAUSIBLE


class Adaptation(Frozen):
    """`estimates` are means over `judged_cases` of the `target_cases`, for each structure that was found or expected.

    `started_from` is the expert that gave the first weights, if any.
    """

    model_config = stored_as(estimates="signs")

    started_from: str | None
    had_source: bool
    target_cases: int
    judged_cases: int
    estimates: Annotated[dict[str, QualityEstimates], Field(min_length=1)]
    verdict: Literal["plausible", "doubtful"]

    @property
    def doubtful(self) -> tuple[str, ...]:
        return tuple(name for name, each in self.estimates.items() if not each.is_plausible)

    @property
    def quality(self) -> float:
        return fmean(each.quality for each in self.estimates.values())
