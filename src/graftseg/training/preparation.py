"""The two passes over the data before training: a first look for the plan, then the cache."""

from dataclasses import dataclass, field

from graftseg.datasets import Case, Labels
from graftseg.errors import DataError, GraftsegError
from graftseg.inference.library import Library
from graftseg.inference.routing import Match, match_all
from graftseg.inference.slicing import misfit
from graftseg.progress import Progress
from graftseg.scans import Scan
from graftseg.store.records import Expert
from graftseg.training.anatomy import Measured, measure
from graftseg.training.budget import Budget
from graftseg.training.cache import Entry, SliceCache
from graftseg.training.calibration import Calibration
from graftseg.training.coding import Coded
from graftseg.training.fingerprint import Fingerprint
from graftseg.training.guiding import Guides
from graftseg.training.kinship import Kinship
from graftseg.training.reading import Reader

_FIRST_LOOK_CASES = 32
_MEASURED_CASES = 200
_LEAST_CASES = 5
# Shares of the budget: what each pass may take, and the point after which training is not worth starting.
_FIRST_LOOK_SHARE = 0.06
_READING_SHARE = 0.25
_TOO_LATE_SHARE = 0.9


@dataclass(frozen=True)
class Prepared:
    cache: SliceCache
    training: list[Entry] = field(default_factory=list)
    held_out: dict[Case, Entry] = field(default_factory=dict)
    measured: list[Measured] = field(default_factory=list)


def first_look(
    reader: Reader, library: Library, relative: Expert | None, budget: Budget
) -> tuple[dict[Case, Fingerprint], list[list[Match]]]:
    """A few training cases' fingerprints, and the model's verdicts on them. `relative` must be able to read them."""
    prints: dict[Case, Fingerprint] = {}
    verdicts: list[list[Match]] = []
    until_s = budget.elapsed_s + budget.share_s(_FIRST_LOOK_SHARE)

    def visit(case: Case, scan: Scan, labels: Labels) -> None:
        if relative and (reason := misfit(scan, relative.plan.view)):
            raise GraftsegError(f"{case.images[0]}: cannot join the family of '{relative.name}', since {reason}.")
        each = Fingerprint.of(scan, labels, reader.dataset.structures)
        if len(prints) < _FIRST_LOOK_CASES or any(each.shapes):
            prints[case] = each
            verdicts.append(match_all(scan, library))

    def enough() -> bool:
        least = _LEAST_CASES if budget.elapsed_s > until_s else _FIRST_LOOK_CASES
        return len(prints) >= least and any(any(each.shapes) for each in prints.values())

    reader.read(reader.training_cases, visit, enough)
    return prints, verdicts


def prepare(
    reader: Reader,
    cache: SliceCache,
    calibration: Calibration,
    kinship: Kinship,
    guides: Guides,
    budget: Budget,
    progress: Progress,
) -> Prepared:
    """Cache every case, or as many as leave most of the budget for training."""
    prepared = Prepared(cache)
    until_s = budget.elapsed_s + budget.share_s(_READING_SHARE)

    def count() -> int:
        return len(prepared.training) + len(prepared.held_out)

    def visit(case: Case, scan: Scan, labels: Labels) -> None:
        if reason := misfit(scan, cache.view):
            raise DataError(f"does not fit the plan made from the other cases: {reason}.")
        coded = Coded.of(labels, reader.dataset.structures)
        guided = guides.add(scan, coded, is_wanted=case not in reader.held_out)
        entry = cache.add(scan, guided)
        calibration.add(scan, case.patient)
        if case in reader.held_out:
            prepared.held_out[case] = entry
        else:
            prepared.training.append(entry)
            kinship.add(case, scan, coded)
            if entry.places and len(prepared.measured) < _MEASURED_CASES:
                prepared.measured.append(
                    Measured(scan.geometry, measure(guided, scan.geometry.spacing_mm), guided.drawn)
                )
        update(count() / len(reader.cases), f"{count()} of {len(reader.cases)} cases")

    def enough() -> bool:
        is_late = budget.elapsed_s > until_s
        return (is_late or cache.is_full) and count() >= _LEAST_CASES and bool(prepared.measured)

    with progress.task("Reading") as update:
        reader.read(reader.cases, visit, enough)
    if budget.elapsed_s > budget.share_s(_TOO_LATE_SHARE):
        raise GraftsegError(
            f"Starting up and reading the data took {budget.elapsed_s:.0f} s, which leaves no time to train. "
            "Give more --minutes."
        )
    if count() < len(reader.cases):
        remedy = "A TMPDIR with more room" if cache.is_full else "More --minutes"
        progress.say(f"Training on {count()} of {len(reader.cases)} cases. {remedy} would use the rest.")
    return prepared
