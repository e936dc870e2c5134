"""What examining the data gave. It is all that the page is made from, and holds no whole scan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from graftseg.metrics import Evaluation, Score
from graftseg.metrics.evaluation import mean_of
from graftseg.store.adaptation import QualityEstimates


@dataclass(frozen=True)
class Slide:
    """One slice. `image` is WebP and `outlines` deflated JSON, both in base64: see `reels`."""

    index: int
    caption: str
    image: str
    outlines: str


@dataclass(frozen=True)
class Reel:
    """Some of a scan's `count` slices, on a `grid` (width, height). `slides` has the most telling first."""

    grid: tuple[int, int]
    aspect: float
    sides: str
    count: int
    slides: Sequence[Slide]


@dataclass(frozen=True)
class Routing:
    """`distances` are from each expert that can read the scan, and up to 1 means that it accepts.

    `judge` is the expert that picked the family or, failing that, the nearest. `rival` is the least distance from
    any other family.
    """

    distances: Mapping[str, float]
    judge: str
    rival: float | None

    @property
    def margin(self) -> float:
        """The share of the accepted distance that is to spare. Below 0, the scan was refused."""
        return 1 - self.distances[self.judge]


@dataclass(frozen=True)
class CaseFindings:
    """A labelled case has `scores`, and in `steps` those of the model's first 1, 2, ... experts, if they took it.

    An unlabelled one has `estimates`, and `sizes` in `unit`: ml, or px for a picture.
    """

    name: str
    status: Literal["ok", "unrecognized", "error"]
    message: str | None = None
    routing: Routing | None = None
    experts: Sequence[str] = ()
    reel: Reel | None = None
    scores: Sequence[Score] = ()
    steps: Sequence[Sequence[Score] | None] = ()
    estimates: Mapping[str, QualityEstimates] = field(default_factory=dict)
    sizes: Mapping[str, float] = field(default_factory=dict)
    unit: str = ""

    @property
    def merits(self) -> dict[str, float]:
        """What cases are ranked by, for each structure: Dice, which a false positive makes 0, or else quality."""
        dice = {s.structure: s.dice or 0.0 for s in self.scores if s.reference_voxels or s.predicted_voxels}
        return dice or {name: estimates.quality for name, estimates in self.estimates.items()}

    @property
    def merit(self) -> float | None:
        return mean_of(self.merits.values())


@dataclass(frozen=True)
class SignsSummary:
    """One structure's signs, as means over the `cases` in which it was found or expected."""

    structure: str
    cases: int
    agreement: float | None
    confidence: float | None
    plausibility: float | None
    prototype_similarity: float | None
    quality: float | None


@dataclass(frozen=True)
class SetFindings:
    """`structures` are those of its labels that are scored, so none if it has no labels."""

    name: str
    structures: Sequence[str]
    notes: Sequence[str]
    cases: Sequence[CaseFindings]

    @property
    def failed(self) -> list[CaseFindings]:
        return [case for case in self.cases if case.status != "ok"]

    def drawn_by(self, expert: str) -> int:
        return sum(expert in case.experts for case in self.cases)

    def distances_from(self, expert: str) -> list[float]:
        """Of the cases that it can read."""
        return [c.routing.distances[expert] for c in self.cases if c.routing and expert in c.routing.distances]

    @cached_property
    def evaluation(self) -> Evaluation:
        return Evaluation(tuple(score for case in self.cases for score in case.scores))

    @cached_property
    def merits(self) -> dict[str, list[float]]:
        """Each structure's, over the cases."""
        merits: dict[str, list[float]] = {}
        for case in self.cases:
            for name, merit in case.merits.items():
                merits.setdefault(name, []).append(merit)
        return merits

    @cached_property
    def estimates(self) -> list[SignsSummary]:
        summaries = []
        for name in dict.fromkeys(name for case in self.cases for name in case.estimates):
            own = [case.estimates[name] for case in self.cases if name in case.estimates]
            means = {
                sign: mean_of(getattr(each, sign) for each in own)
                for sign in (*QualityEstimates.model_fields, "quality")
            }
            summaries.append(SignsSummary(name, len(own), **means))
        return summaries

    @property
    def quality(self) -> float | None:
        return mean_of(summary.quality for summary in self.estimates)

    @cached_property
    def dice_by_step(self) -> list[float | None]:
        """Over the same cases and structures at every step. None while the model refuses them all."""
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
class Point:
    structure: str
    is_target: bool


@dataclass(frozen=True)
class Cloud:
    """`places` run from 0 to 1. `matched` is the share of target points whose nearest source point is their like."""

    places: Sequence[Sequence[float]]
    matched: float


@dataclass(frozen=True)
class Alignment:
    """The same `points`, from `cases` source and target scans, before and after an adaptation.

    `start` is the expert that stands for before, if it is not the bare backbone.
    """

    points: Sequence[Point]
    cases: tuple[int, int]
    start: str | None
    before: Cloud
    after: Cloud


@dataclass(frozen=True)
class Findings:
    """`alignments` are by the adapted expert's name."""

    sets: Sequence[SetFindings] = ()
    alignments: Mapping[str, Alignment] = field(default_factory=dict)
