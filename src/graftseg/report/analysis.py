"""Running the model on the report's data, one case at a time, and keeping what the page needs of each."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from graftseg.datasets import Labels
from graftseg.evaluation.pairs import Prediction
from graftseg.evaluation.scoring import LabelMatching, UnmatchedError, load_cases
from graftseg.inference.predictor import Predictor
from graftseg.inference.result import Result
from graftseg.inference.router import Route
from graftseg.metrics import DEFAULT_TOLERANCE_MM
from graftseg.networks.cache import ModelCache
from graftseg.rendering.slices import ScanSlices
from graftseg.report.case_sets import CaseSet
from graftseg.report.content import CaseReport, ReportContent, Routing, SetReport
from graftseg.report.feature_alignment import FeatureSampler, alignments, feature_samplers
from graftseg.report.forgetting import StepScores, scores_by_step
from graftseg.report.quality import estimate_quality
from graftseg.report.viewer_slices import MaskPair, bytes_per_case, encode_slices
from graftseg.routing.matching import nearest_to_accept
from graftseg.runtime.errors import DataError, as_data_error
from graftseg.runtime.progress import Progress
from graftseg.scans import Scan


def analyse(sets: Sequence[CaseSet], cache: ModelCache, progress: Progress) -> ReportContent:
    """Predict every case, and score it or, if it has no labels, estimate its quality."""
    allowed_bytes = bytes_per_case(sum(len(each.cases) for each in sets))
    analyser = _Analyser(cache, feature_samplers(cache), allowed_bytes, progress)
    matched = [_match_labels(each, cache) for each in sets]  # This comes first, since misnumbered labels raise.
    reports = [analyser.analyse_set(each, *match) for each, match in zip(sets, matched, strict=True)]
    return ReportContent(reports, alignments(analyser.samplers))


def _match_labels(data: CaseSet, cache: ModelCache) -> tuple[LabelMatching | None, list[str]]:
    """Return how a set's labels match the model's structures, if they do, and any notes about that."""
    if not data.dataset:
        return None, []
    try:
        matching = LabelMatching.of(Predictor(cache), data.dataset)
    except UnmatchedError as error:
        return None, [f"Not scored: {error.cause} Give them the model's names with --label, or in a dataset.json."]
    notes = [matching.note] if matching.note else []
    pairs = zip(data.dataset.structures, matching.scored, strict=True)
    if guessed := [f"{each.colour or each.value} as {name}" for each, name in pairs if name and not each.name]:
        notes.insert(0, f"The labels have no names, and were read as the model's: {', '.join(guessed)}.")
    return matching, notes


@dataclass(frozen=True)
class _Analyser:
    cache: ModelCache
    samplers: Sequence[FeatureSampler]
    allowed_bytes: int
    progress: Progress

    def analyse_set(self, data: CaseSet, matching: LabelMatching | None, notes: Sequence[str]) -> SetReport:
        self.progress.say(
            f"{data.name}: {len(data.cases)} case(s), {'with' if matching else 'without'} labels to score."
        )
        reports = []
        for case, loaded in load_cases(data.cases, data.load, f"Analysing {data.name}", self.progress):
            if isinstance(loaded, DataError):
                report = CaseReport(case.name, "error", str(loaded))
            else:
                report = self._analyse_case(case.name, *loaded, matching)
            reports.append(replace(report, message=report.message and data.without_folders(report.message)))
        scored = [name for name in matching.scored if name] if matching else ()
        return SetReport(data.name, scored, [data.without_folders(note) for note in (*notes, *data.problems)], reports)

    def _analyse_case(self, name: str, scan: Scan, labels: Labels | None, matching: LabelMatching | None) -> CaseReport:
        """Predict one case, score it or estimate its quality, and then sample its features and encode its slices."""
        route, result = Route([scan], {}), Result("unrecognized", scan)
        try:
            with as_data_error(name):
                predictor = Predictor(self.cache, probabilities=not matching)
                route = predictor.router.route(scan)
                result = predictor.predict(scan, route)
            report = CaseReport(name, result.status, result.message, _routing(route), result.experts)
        except DataError as error:
            report = CaseReport(name, "error", str(error))

        if matching and labels:
            # As in `evaluate`, a case that got no mask is scored as an empty one.
            prediction = matching.prediction(result) if report.status == "ok" else Prediction.empty(labels)
            scores = matching.score(name, scan, prediction, labels, DEFAULT_TOLERANCE_MM)
            steps: list[StepScores] = [None] * len(self.cache.model.experts)
            if report.status != "error":
                steps = list(scores_by_step(route, labels, scores, matching, self.cache))
            report = replace(report, scores=scores, steps=steps)
        elif result.own_masks:
            voxel_size, unit = (1.0, "px") if scan.is_2d else (scan.geometry.voxel_ml, "ml")
            cropped = result.own_masks.cropped
            sizes = {each: int(np.count_nonzero(cropped(each)[1][0])) * voxel_size for each in result.labels.values()}
            report = replace(report, estimates=estimate_quality(route, result, self.cache), sizes=sizes, unit=unit)

        def masks() -> Iterable[MaskPair]:
            if matching and labels:
                return matching.pairs(prediction, labels)
            return ((each, result.layer(each), None) for each in result.labels.values())

        if report.status != "error":
            for sampler in self.samplers:
                sampler.add_case(route, masks())
        return replace(report, stack=encode_slices(ScanSlices(scan, len(route.frames)), masks, self.allowed_bytes))


def _routing(route: Route) -> Routing | None:
    """Summarise a route for the page, or return None if no expert can read the scan."""
    readable = [match for match in route.matches if math.isfinite(match.ratio)]
    if not readable:
        return None
    expert = (nearest_to_accept(readable) or route.nearest).expert
    next_family = min((match.ratio for match in readable if match.expert.family != expert.family), default=None)
    return Routing({match.expert.name: match.ratio for match in readable}, expert.name, next_family)
