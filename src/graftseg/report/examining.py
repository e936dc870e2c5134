"""Running the model over the report's data, one case at a time, and keeping what the page needs of each."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from graftseg.datasets import Labels, read_each
from graftseg.evaluation.pairs import Prediction
from graftseg.evaluation.scoring import LabelMatching, UnmatchedError, score_pairs
from graftseg.inference.predictor import Predictor
from graftseg.inference.result import Result
from graftseg.inference.routes import Route
from graftseg.labels.maps import Mask
from graftseg.metrics import DEFAULT_TOLERANCE_MM, Score, dice
from graftseg.networks.cache import ModelCache
from graftseg.rendering.slices import ScanSlices
from graftseg.report.feature_alignment import Aligner, aligners, alignments
from graftseg.report.findings import CaseFindings, Findings, Routing, SetFindings
from graftseg.report.quality import signs_of
from graftseg.report.sets import CaseSet
from graftseg.report.slices import allowance, reel
from graftseg.report.steps import Routed, steps
from graftseg.routing.router import nearest_to_accept
from graftseg.runtime.errors import DataError, as_data_error
from graftseg.runtime.progress import Progress
from graftseg.scans import Scan


def examine(sets: Sequence[CaseSet], cache: ModelCache, progress: Progress) -> Findings:
    examiner = _Examiner(cache, aligners(cache), allowance(sum(len(each.cases) for each in sets)))
    matched = [_matched(each, cache) for each in sets]  # first, since misnumbered labels stop the report
    found = [examiner.of_set(each, *match, progress) for each, match in zip(sets, matched, strict=True)]
    return Findings(found, alignments(examiner.aligners))


def _matched(data: CaseSet, cache: ModelCache) -> tuple[LabelMatching | None, list[str]]:
    """How a set is scored, if it can be, and the notes on it."""
    try:
        matching = LabelMatching.of(Predictor(cache), data.dataset) if data.dataset else None
    except UnmatchedError as error:
        remedy = "Give them the model's names with --label, or in a dataset.json."
        return None, [f"Not scored: {error.cause} {remedy}", *data.problems]
    return matching, [*filter(None, (_guessed_names(matching), matching.note) if matching else ()), *data.problems]


@dataclass(frozen=True)
class _Examiner:
    cache: ModelCache
    aligners: Sequence[Aligner]
    allowed_bytes: int

    def of_set(
        self, data: CaseSet, matching: LabelMatching | None, notes: Sequence[str], progress: Progress
    ) -> SetFindings:
        progress.say(f"{data.name}: {len(data.cases)} case(s), {'with' if matching else 'without'} labels to score.")
        cases: list[CaseFindings] = []
        with progress.task(f"Examining {data.name}") as update:
            for case, loaded in zip(data.cases, read_each(data.load, data.cases, 1), strict=True):
                update(len(cases) / len(data.cases), f"{len(cases)} of {len(data.cases)} cases")
                if isinstance(loaded, DataError):
                    cases.append(CaseFindings(case.name, "error", str(loaded)))
                else:
                    cases.append(self._of_case(case.name, *loaded, matching))
        cases = [replace(case, message=data.without_folders(case.message)) if case.message else case for case in cases]
        scored = [name for name in matching.scored if name] if matching else ()
        return SetFindings(data.name, scored, [data.without_folders(note) for note in notes], cases)

    def _of_case(self, name: str, scan: Scan, labels: Labels | None, matching: LabelMatching | None) -> CaseFindings:
        route, result = Route([scan], {}), Result("unrecognized", scan)
        try:
            with as_data_error(name):
                route, is_judged = Predictor(self.cache).router.route(scan), not (matching and labels)
                result = Routed(self.cache, route, len(route.matches), probabilities=is_judged).predict(scan)
            found = CaseFindings(name, result.status, result.message, _routing(route), result.experts)
        except DataError as error:
            found = CaseFindings(name, "error", str(error))
        if matching and labels:
            return self._scored(found, route, result, labels, matching)
        return self._judged(found, route, result)

    def _scored(
        self, found: CaseFindings, route: Route, result: Result, labels: Labels, matching: LabelMatching
    ) -> CaseFindings:
        """A case with no mask is scored as an empty one, as `evaluate` does."""
        prediction = matching.prediction(result) if found.status == "ok" else Prediction.empty(labels)
        scores = score_pairs(found.name, result.scan, matching.pairs(prediction, labels), DEFAULT_TOLERANCE_MM)
        by_step: list[Sequence[Score] | None] = [None] * len(self.cache.model.experts)
        if found.status != "error":
            by_step = list(self._by_step(route, result.scan, scores, labels, matching))
            for aligner in self.aligners:
                aligner.offer(route, lambda: ((name, truth) for name, _, truth in matching.pairs(prediction, labels)))
        shown = reel(
            ScanSlices(result.scan),
            lambda: (pair[1:] for pair in matching.pairs(prediction, labels)),
            self.allowed_bytes,
        )
        return replace(found, scores=scores, steps=by_step, reel=shown)

    def _by_step(
        self, route: Route, scan: Scan, last: Sequence[Score], labels: Labels, matching: LabelMatching
    ) -> Iterator[Sequence[Score] | None]:
        predictors = list(steps(self.cache, route))
        known: dict[Hashable, Sequence[Score] | None] = {predictors[-1].influences: last, None: None}
        for predictor in predictors:
            if predictor.influences not in known:
                pairs = matching.pairs(matching.prediction(predictor.predict(scan)), labels)
                known[predictor.influences] = [s.with_dice(dice(*p[1:])) for s, p in zip(last, pairs, strict=True)]
            yield known[predictor.influences]

    def _judged(self, found: CaseFindings, route: Route, result: Result) -> CaseFindings:
        scan, frames = result.scan, len(route.frames)
        names = list(result.labels.values())
        shown = reel(ScanSlices(scan, frames), lambda: ((result.layer(n), None) for n in names), self.allowed_bytes)
        if found.status != "ok":
            return replace(found, reel=shown)

        def first_frames() -> Iterator[tuple[str, Mask]]:
            return ((name, result.layer(name).reshape(-1, *scan.geometry.shape)[0]) for name in names)

        for aligner in self.aligners:
            aligner.offer(route, first_frames)
        each, unit = (1.0, "px") if scan.is_2d else (scan.geometry.voxel_ml, "ml")
        sizes = {name: int(np.count_nonzero(mask)) * each for name, mask in first_frames()}
        return replace(found, reel=shown, estimates=signs_of(route, result, self.cache), sizes=sizes, unit=unit)


def _guessed_names(matching: LabelMatching) -> str | None:
    pairs = zip(matching.dataset.structures, matching.scored, strict=True)
    if guessed := [f"{each.colour or each.value} as {name}" for each, name in pairs if name and not each.name]:
        return f"The labels have no names, and were read as the model's: {', '.join(guessed)}."
    return None


def _routing(route: Route) -> Routing | None:
    """None where no expert can read the scan."""
    readable = [match for match in route.matches if math.isfinite(match.ratio)]
    if not readable:
        return None
    judge = (nearest_to_accept(readable) or route.nearest).expert
    rival = min((match.ratio for match in readable if match.expert.family != judge.family), default=None)
    return Routing({match.expert.name: match.ratio for match in readable}, judge.name, rival)
