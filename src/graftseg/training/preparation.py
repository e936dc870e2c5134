"""The two passes over the cases before training: a few for the fingerprint, and then all into the slice cache."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from graftseg.config.budget import Budget
from graftseg.config.preprocessing import Preprocessing
from graftseg.datasets import Case
from graftseg.planning.fingerprint import Fingerprint
from graftseg.planning.shapes import Measured, measure
from graftseg.routing.calibration import Calibration
from graftseg.runtime.errors import DataError, GraftsegError
from graftseg.runtime.progress import Progress
from graftseg.scans import Scan
from graftseg.training.cases import Cases, LabelledCases
from graftseg.transforms.label_codes import EncodedLabels
from graftseg.transforms.preprocessing import Slicing, cropped, incompatibility
from graftseg.transforms.slice_cache import Entry, SliceCache
from graftseg.transforms.synthetic_images import synthetic_examples


@dataclass(frozen=True)
class Prepared:
    """The cached cases. `joining_later` lists the `held_out` cases that are trained on once they have been scored."""

    cache: SliceCache
    training: list[Entry] = field(default_factory=list)
    held_out: dict[Case, Entry] = field(default_factory=dict)
    joining_later: list[Entry] = field(default_factory=list)
    synthetic: list[Entry] = field(default_factory=list)
    measured: list[Measured] = field(default_factory=list)


def fingerprint(
    cases: Cases, budget: Budget, progress: Progress, observe: Callable[[Case, Scan], None] = lambda *_: None
) -> list[Fingerprint]:
    """Fingerprint a few training cases, of which at least one has a label if any has. `observe` sees each of them."""
    fingerprints: list[Fingerprint] = []
    settings, is_late = cases.settings, budget.deadline(cases.settings.fingerprint_share)

    def visit(case: Case, scan: Scan, labels: EncodedLabels | None) -> None:
        progress.stop_if_cancelled()
        each = Fingerprint.of(case, scan, labels)
        if len(fingerprints) < settings.fingerprint_cases or any(each.shapes):
            fingerprints.append(each)
            observe(case, scan)

    def enough() -> bool:
        least = min(settings.fingerprint_cases, settings.least_cases if is_late() else math.inf)
        return len(fingerprints) >= least and any(any(each.shapes) or not each.shapes for each in fingerprints)

    cases.read(cases.training_cases, visit, enough)
    return fingerprints


def prepare(
    cases: Cases,
    cache: SliceCache,
    heads: int,
    fingerprints: Sequence[Fingerprint],
    budget: Budget,
    progress: Progress,
    calibration: Calibration | None,
    add_labels: Callable[[Case, Scan, EncodedLabels], EncodedLabels] = lambda case, scan, labels: labels,
) -> Prepared:
    """Cache every case, or as many as leave most of the budget for training.

    A case without labels is cached with all of its `heads` unknown. Any `calibration` is shown the training scans.
    A case is not measured again if one of the `fingerprints` has a shape for each of the heads.
    """
    prepared, settings, rng = Prepared(cache), cases.settings, np.random.default_rng(0)
    is_labelled, total = isinstance(cases, LabelledCases), len(cases.cases)
    per_case = settings.synthetic_images / (1 + settings.second_lesion_share) / total
    rounds, is_late = min(math.ceil(per_case), settings.synthetic_rounds), budget.deadline(settings.reading_share)
    known = {each.case: each for each in fingerprints if len(each.shapes) == heads}
    read: set[Case] = set()

    def add_synthetic(case: Case, scan: Scan, labels: EncodedLabels) -> None:
        for image, codes in synthetic_examples(scan, labels, rng, settings):
            prepared.synthetic.append(replace(cache.add(image, codes), is_synthetic=True))
            if calibration and not prepared.synthetic[-1].foreground:
                calibration.add_part(image, case.patient)

    def visit(case: Case, scan: Scan, labels: EncodedLabels | None) -> None:
        if reason := incompatibility(scan, cache.preprocessing):
            raise DataError(f"does not fit the plan made from the other cases: {reason}.")
        is_trained_on = cases.is_trained_on(case)
        if calibration and is_trained_on:
            calibration.add(case, scan, case.patient)
        scan = scan if labels else _thinned(scan, cache.preprocessing, settings.unlabelled_step_px)
        labels = add_labels(case, scan, labels) if labels else EncodedLabels.unknown(scan.geometry.shape, heads)
        entry = cache.add(scan, labels)
        if case in cases.held_out:
            prepared.held_out[case] = entry
            prepared.joining_later.extend([entry] if is_trained_on else [])
        else:
            prepared.training.append(entry)
            for _ in range(rounds if len(prepared.synthetic) < settings.synthetic_images else 0):
                add_synthetic(case, scan, labels)
        if is_trained_on and entry.foreground and len(prepared.measured) < settings.measured_cases:
            shapes = known[case].shapes if case in known else measure(labels, scan.geometry.spacing_mm)
            prepared.measured.append(Measured(scan.geometry, shapes, labels.annotated))
        read.add(case)
        update(len(read) / total, f"{len(read)} of {total} {noun}")

    def enough() -> bool:
        has_least = len(read) >= max(settings.least_cases, cases.needed) and (prepared.measured or not is_labelled)
        return (is_late() or cache.is_full) and bool(has_least)

    title, noun = ("Reading", "cases") if is_labelled else ("Reading the target", "scans")
    with progress.task(title) as update:
        cases.read(cases.cases, visit, enough)
    if budget.elapsed_s > budget.share_s(settings.timeout_share):
        raise GraftsegError(
            f"Starting up and reading the data took {budget.elapsed_s:.0f} s, which leaves no time to train. "
            "Give more --minutes."
        )
    if len(read) < total:
        remedy = "A TMPDIR with more room" if cache.is_full else "More --minutes"
        progress.say(f"Training on {len(read)} of {total} cases. {remedy} would use the rest.")
    return prepared


def _thinned(scan: Scan, preprocessing: Preprocessing, step_px: float) -> Scan:
    """Leave out slices that are closer together than the network's context, since the teacher labels every slice."""
    slicing = Slicing.of(scan, preprocessing)
    step_mm = min((mm for mm in preprocessing.context_mm if mm > 0), default=step_px * (preprocessing.pixel_mm or 0))
    step = max(int(step_mm / slicing.gap_mm), 1)
    return cropped(scan, [slice(None, None, step if axis == slicing.axis else 1) for axis in range(3)])
