"""The content of a report: everything that the page is rendered from. It holds no whole scan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from graftseg.metrics import Evaluation, Score
from graftseg.metrics.evaluation import mean_of
from graftseg.report.viewer_slices import SliceStack
from graftseg.store.adaptation import QualityEstimates

ESTIMATES = ("quality", *QualityEstimates.model_fields)
"""The names of the quality estimates, in the order of the page's columns."""


@dataclass(frozen=True)
class Routing:
    """How one scan was routed.

    `distances` has each expert that can read the scan, and up to 1 means that it accepts it. `expert` is the one that
    decided the family or, for a refused scan, the nearest. `next_family` is the least distance from any other family.
    """

    distances: Mapping[str, float]
    expert: str
    next_family: float | None

    @property
    def margin(self) -> float:
        """The share of the accepted distance that is to spare. Below 0, the scan was refused."""
        return 1 - self.distances[self.expert]


@dataclass(frozen=True)
class CaseReport:
    """The results for one case.

    A labelled case has `scores`. Its `steps` are the scores of the model's first 1, 2, ... experts, or None where those
    refuse the scan. An unlabelled case has `estimates`, and `sizes` in `unit`: ml, or px for a 2D image.
    """

    name: str
    status: Literal["ok", "unrecognized", "error"]
    message: str | None = None
    routing: Routing | None = None
    experts: Sequence[str] = ()
    stack: SliceStack | None = None
    scores: Sequence[Score] = ()
    steps: Sequence[Sequence[Score] | None] = ()
    estimates: Mapping[str, QualityEstimates] = field(default_factory=dict)
    sizes: Mapping[str, float] = field(default_factory=dict)
    unit: str = ""

    @cached_property
    def dice_or_quality(self) -> dict[str, float]:
        """The value for each structure by which cases are ranked. A false positive has a Dice of 0."""
        dice = {s.structure: s.dice or 0.0 for s in self.scores if s.reference_voxels or s.predicted_voxels}
        return dice or {name: estimates.quality for name, estimates in self.estimates.items()}


@dataclass(frozen=True)
class SetReport:
    """The results for one set of cases. `structures` are the scored ones, so an unlabelled set has none."""

    name: str
    structures: Sequence[str]
    notes: Sequence[str]
    cases: Sequence[CaseReport]

    @property
    def failed(self) -> list[CaseReport]:
        return [case for case in self.cases if case.status != "ok"]

    def segmented_by(self, expert: str) -> int:
        return sum(expert in case.experts for case in self.cases)

    def distances_from(self, expert: str) -> list[float]:
        """Return the distance of each case that this expert can read."""
        return [c.routing.distances[expert] for c in self.cases if c.routing and expert in c.routing.distances]

    @cached_property
    def evaluation(self) -> Evaluation:
        return Evaluation(tuple(score for case in self.cases for score in case.scores))

    @cached_property
    def dice_or_quality(self) -> dict[str, list[float]]:
        """The cases' values, by structure."""
        values: dict[str, list[float]] = {}
        for case in self.cases:
            for name, value in case.dice_or_quality.items():
                values.setdefault(name, []).append(value)
        return values

    @cached_property
    def estimates(self) -> dict[str, dict[str, float | None]]:
        """Each structure's quality estimates, as means over the cases in which it was found or expected."""
        means = {}
        for name in dict.fromkeys(name for case in self.cases for name in case.estimates):
            found = [case.estimates[name] for case in self.cases if name in case.estimates]
            means[name] = {key: mean_of(getattr(each, key) for each in found) for key in ESTIMATES}
        return means

    @property
    def quality(self) -> float | None:
        return mean_of(means["quality"] for means in self.estimates.values())

    @cached_property
    def dice_by_step(self) -> list[float | None]:
        """The mean Dice at each step, always over the same cases and structures. It is None if all were refused."""
        cases = [case for case in self.cases if case.steps]
        means = []
        for step in zip(*(case.steps for case in cases), strict=True):
            scores = (own or [score.with_dice(0) for score in c.scores] for own, c in zip(step, cases, strict=True))
            means.append(Evaluation(tuple(score for own in scores for score in own)).dice if any(step) else None)
        return means

    @property
    def forgotten(self) -> float | None:
        """The Dice points by which the last step falls short of the best."""
        reached = [dice for dice in self.dice_by_step if dice is not None]
        return max(reached) - (self.dice_by_step[-1] or 0) if reached else None


@dataclass(frozen=True)
class Embedding:
    """A t-SNE of feature vectors, whose `coordinates` (x, y) run from 0 to 1.

    `matched` is the share of target points whose nearest source point belongs to the same structure.
    """

    coordinates: Sequence[Sequence[float]]
    matched: float


@dataclass(frozen=True)
class FeatureAlignment:
    """The features at the same points before and after an adaptation.

    Each of the `points` has its structure's name, and whether it lies in a target scan. `cases` counts the source and
    the target scans. `baseline` names the expert whose features are `before`, or is None for the frozen backbone.
    """

    points: Sequence[tuple[str, bool]]
    cases: tuple[int, ...]
    baseline: str | None
    before: Embedding
    after: Embedding


@dataclass(frozen=True)
class ReportContent:
    """The results for each set, and the feature alignment of each adapted expert by its name."""

    sets: Sequence[SetReport] = ()
    alignments: Mapping[str, FeatureAlignment] = field(default_factory=dict)
