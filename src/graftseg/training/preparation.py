"""The two passes over the data before training: a first look for the plan, then the cache."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from graftseg.config.budget import Budget
from graftseg.datasets import Case, Labels
from graftseg.planning.fingerprint import Fingerprint
from graftseg.planning.shapes import Measured, measure
from graftseg.runtime.errors import DataError, GraftsegError
from graftseg.runtime.progress import Progress
from graftseg.scans import Scan
from graftseg.training.reading import Reader
from graftseg.transforms.label_codes import Coded
from graftseg.transforms.preprocessing import misfit
from graftseg.transforms.slice_cache import Entry, SliceCache
from graftseg.transforms.synthetic_images import synthetic_examples

_FIRST_LOOK_CASES = 32
_MEASURED_CASES = 200
_LEAST_CASES = 5
_MOST_SYNTHETIC, _MOST_ROUNDS, _WITH_COPY = 500, 4, 0.6
# Shares of the budget: what each pass may take, and the point after which training is not worth starting.
_FIRST_LOOK_SHARE = 0.06
_READING_SHARE = 0.25
_TOO_LATE_SHARE = 0.9


@dataclass(frozen=True)
class Prepared:
    """`spare` are the `held_out` cases that teach once they have been scored. `synthetic` are made from the others."""

    cache: SliceCache
    training: list[Entry] = field(default_factory=list)
    held_out: dict[Case, Entry] = field(default_factory=dict)
    spare: list[Entry] = field(default_factory=list)
    synthetic: list[Entry] = field(default_factory=list)
    measured: list[Measured] = field(default_factory=list)


def first_look(
    reader: Reader, budget: Budget, also: Callable[[Case, Scan], None] = lambda *_: None
) -> dict[Case, Fingerprint]:
    """A few training cases' fingerprints. Each of those cases is shown to `also`."""
    prints: dict[Case, Fingerprint] = {}
    until_s = budget.elapsed_s + budget.share_s(_FIRST_LOOK_SHARE)

    def visit(case: Case, scan: Scan, labels: Labels) -> None:
        each = Fingerprint.of(scan, labels, reader.dataset.structures)
        if len(prints) < _FIRST_LOOK_CASES or any(each.shapes):
            prints[case] = each
            also(case, scan)

    def enough() -> bool:
        least = _LEAST_CASES if budget.elapsed_s > until_s else _FIRST_LOOK_CASES
        return len(prints) >= least and any(any(each.shapes) for each in prints.values())

    reader.read(reader.training_cases, visit, enough)
    return prints


def prepare(
    reader: Reader,
    cache: SliceCache,
    budget: Budget,
    progress: Progress,
    study: Callable[[Case, Scan, Coded], Coded] = lambda case, scan, coded: coded,
    on_negative: Callable[[Scan, str], None] = lambda scan, patient: None,
) -> Prepared:
    """Cache every case, or as many as leave most of the budget for training.

    `study` may add to a case's labels. `on_negative` is shown each negative example, with its patient.
    """
    prepared, rng = Prepared(cache), np.random.default_rng(0)
    rounds = min(math.ceil(_MOST_SYNTHETIC / (1 + _WITH_COPY) / len(reader.cases)), _MOST_ROUNDS)
    until_s = budget.elapsed_s + budget.share_s(_READING_SHARE)

    def count() -> int:
        return len(prepared.training) + len(prepared.held_out)

    def visit(case: Case, scan: Scan, labels: Labels) -> None:
        if reason := misfit(scan, cache.view):
            raise DataError(f"does not fit the plan made from the other cases: {reason}.")
        coded = study(case, scan, Coded.of(labels, reader.dataset.structures))
        entry = cache.add(scan, coded)
        if case in reader.held_out:
            prepared.held_out[case] = entry
        else:
            prepared.training.append(entry)
            for _ in range(rounds * (len(prepared.synthetic) < _MOST_SYNTHETIC)):
                for example, own in synthetic_examples(scan, coded, rng, with_copy=rng.random() < _WITH_COPY):
                    prepared.synthetic.append(replace(cache.add(example, own), is_synthetic=True))
                    if not prepared.synthetic[-1].places:
                        on_negative(example, case.patient)
        if reader.teaches(case):
            prepared.spare.extend([entry] * (case in reader.held_out))
            if entry.places and len(prepared.measured) < _MEASURED_CASES:
                prepared.measured.append(Measured(scan.geometry, measure(coded, scan.geometry.spacing_mm), coded.drawn))
        update(count() / len(reader.cases), f"{count()} of {len(reader.cases)} cases")

    def enough() -> bool:
        is_late = budget.elapsed_s > until_s
        return (is_late or cache.is_full) and count() >= max(_LEAST_CASES, reader.needed) and bool(prepared.measured)

    with progress.task("Reading") as update:
        reader.read(reader.cases, visit, enough)
    after_reading(count(), len(reader.cases), cache, budget, progress)
    return prepared


def after_reading(count: int, total: int, cache: SliceCache, budget: Budget, progress: Progress) -> None:
    """Stop if no time is left, and say so if cases were left unread."""
    if budget.elapsed_s > budget.share_s(_TOO_LATE_SHARE):
        raise GraftsegError(
            f"Starting up and reading the data took {budget.elapsed_s:.0f} s, which leaves no time to train. "
            "Give more --minutes."
        )
    if count < total:
        remedy = "A TMPDIR with more room" if cache.is_full else "More --minutes"
        progress.say(f"Training on {count} of {total} cases. {remedy} would use the rest.")
