"""The scores of a data set, averaged over cases and then over structures."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from statistics import fmean
from typing import Any

from graftseg.metrics import spreadsheet
from graftseg.metrics.scoring import DEFAULT_TOLERANCE_MM, Score, Unit


@dataclass(frozen=True)
class StructureSummary:
    """One structure's mean scores over the cases whose reference holds it.

    Attributes:
        structure: The structure's name.
        cases: The number of cases whose reference holds the structure.
        dice: The mean Dice, in percent.
        hd95: The mean 95th percentile Hausdorff distance, in `unit`.
        asd: The mean average surface distance, in `unit`.
        surface_dice: The mean surface Dice, in percent.
        unit: "mm" or "px". If the cases mix the two, this and both distances are None.
        missed: How many of the cases had an empty prediction. They count as 0 in both Dice scores, and are left out of
            both distances.
        false_positive_cases: The number of other cases, whose reference lacks the structure, that predict it.
        false_positive_voxels: The number of voxels that are predicted in those cases.
    """

    structure: str
    cases: int
    dice: float | None
    hd95: float | None
    asd: float | None
    surface_dice: float | None
    unit: Unit | None
    missed: int
    false_positive_cases: int
    false_positive_voxels: int


@dataclass(frozen=True)
class Evaluation:
    """The scores of a data set.

    Attributes:
        scores: A score for each case and structure.
        failures: The reason for each case that could not be read or segmented. This changes no mean, since a failed
            case counts only through the scores that are given for it.
        tolerance_mm: The tolerance that the surface Dice was computed with.
    """

    scores: tuple[Score, ...]
    failures: Mapping[str, str] = field(default_factory=dict)
    tolerance_mm: float = DEFAULT_TOLERANCE_MM

    @cached_property
    def structures(self) -> tuple[StructureSummary, ...]:
        """A summary of each structure, in the order of their first scores."""
        grouped: dict[str, list[Score]] = {}
        for score in self.scores:
            grouped.setdefault(score.structure, []).append(score)
        return tuple(_summarise(structure, scores) for structure, scores in grouped.items())

    @property
    def dice(self) -> float | None:
        """Mean Dice in percent, over cases and then structures. None if no reference holds any structure."""
        return mean_of(summary.dice for summary in self.structures)

    @property
    def surface_dice(self) -> float | None:
        """Mean surface Dice in percent, averaged like `dice`."""
        return mean_of(summary.surface_dice for summary in self.structures)

    @property
    def hd95(self) -> float | None:
        """Mean HD95 in `unit`, without the `missed` structures."""
        return mean_of(summary.hd95 for summary in self.structures) if self.unit else None

    @property
    def asd(self) -> float | None:
        """Mean ASD in `unit`, without the `missed` structures."""
        return mean_of(summary.asd for summary in self.structures) if self.unit else None

    @property
    def unit(self) -> Unit | None:
        """The unit of the distance means. None if there are no scores, or they mix millimetres and pixels."""
        return _shared_unit(self.scores)

    @property
    def missed(self) -> int:
        """How many pairs of case and structure the distance means leave out for an empty prediction."""
        return sum(summary.missed for summary in self.structures)

    def to_dict(self) -> dict[str, Any]:
        """Return all the results as plain values that strict JSON can hold."""
        return {
            "dice": self.dice,
            "hd95": self.hd95,
            "asd": self.asd,
            "surface_dice": self.surface_dice,
            "unit": self.unit,
            "missed": self.missed,
            "tolerance_mm": float(self.tolerance_mm),
            "structures": [asdict(summary) for summary in self.structures],
            "cases": [asdict(score) for score in self.scores],
            "failures": dict(self.failures),
        }

    def to_csv(self) -> str:
        """Return CSV with a row per case and structure, and then a row for each failed case that has no scores."""
        rows = [asdict(score) | {"failure": self.failures.get(score.case)} for score in self.scores]
        scored = {score.case for score in self.scores}
        rows += [{"case": case, "failure": why} for case, why in self.failures.items() if case not in scored]
        return spreadsheet.to_csv([*(column.name for column in fields(Score)), "failure"], rows)


def _summarise(structure: str, scores: Sequence[Score]) -> StructureSummary:
    unit = _shared_unit(scores)
    return StructureSummary(
        structure=structure,
        cases=sum(score.reference_voxels > 0 for score in scores),
        dice=mean_of(score.dice for score in scores),
        hd95=mean_of(score.hd95 for score in scores) if unit else None,
        asd=mean_of(score.asd for score in scores) if unit else None,
        surface_dice=mean_of(score.surface_dice for score in scores),
        unit=unit,
        missed=sum(score.missed for score in scores),
        false_positive_cases=sum(score.false_positive for score in scores),
        false_positive_voxels=sum(score.predicted_voxels for score in scores if score.false_positive),
    )


def _shared_unit(scores: Sequence[Score]) -> Unit | None:
    """Return the unit that the scores with distances share, or that all scores share if none has a distance."""
    measured = [score for score in scores if score.hd95 is not None]
    units = {score.unit for score in measured or scores}
    return units.pop() if len(units) == 1 else None


def mean_of(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are not None, or None if there is no such value."""
    defined = [value for value in values if value is not None]
    return fmean(defined) if defined else None
