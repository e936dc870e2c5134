"""Scoring labelled data: against a model's predictions, or against a folder of masks."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from graftseg.datasets import Case, Dataset, Input, Labels, read_each, read_prediction
from graftseg.evaluation.numbering import check_against_model, check_numbering
from graftseg.evaluation.pairs import NamedMap, Pair, Prediction, named_pairs
from graftseg.labels.names import name_key
from graftseg.metrics import Evaluation, Score, score
from graftseg.outputs.identity import Identity
from graftseg.outputs.manifest import Manifest, Outcome
from graftseg.runtime.errors import DataError, GraftsegError, as_data_error
from graftseg.runtime.progress import Progress
from graftseg.scans import Scan, stem
from graftseg.scans.writing import is_segments_name
from graftseg.store.records import Expert

if TYPE_CHECKING:  # scoring a folder of masks needs no torch
    from graftseg.inference.predictor import Predictor
    from graftseg.inference.result import Result

Source = Callable[[Case, Scan], Prediction]
"""Gives a case's prediction, or raises DataError."""

_ROUTED_FOR_NAMES = 7


class UnmatchedError(GraftsegError):
    """The data's labels cannot be matched with the model's structures. `cause` leaves out what to do."""

    def __init__(self, root: Path, cause: str, remedy: str) -> None:
        self.cause = cause
        super().__init__(f"{root}: {cause} {remedy}")


@dataclass(frozen=True)
class LabelMatching:
    """How a model's results are held against a data set. `names` are its structures as the model calls them.

    `scored` has None in place of those that the scans' family has never learned.
    """

    dataset: Dataset
    names: Sequence[str]
    scored: Sequence[str | None]
    overlapping: Container[str]

    @classmethod
    def of(cls, predictor: Predictor, dataset: Dataset) -> LabelMatching:
        experts = _serving(predictor, dataset)
        names = _names(dataset, experts)
        known = {name_key(structure.name) for expert in experts for structure in expert.structures}
        if len(known | set(map(name_key, names))) > 1:
            check_against_model(dataset, names, predictor)
        scored = [name if name_key(name) in known else None for name in names]
        if not any(scored):
            raise UnmatchedError(
                dataset.root,
                f"family '{experts[0].family}' has none of its structures ({', '.join(names)}).",
                "Give them the model's names with --label, or choose an --expert.",
            )
        return cls(dataset, names, scored, {s.name for expert in experts for s in expert.structures if s.overlaps})

    @property
    def note(self) -> str | None:
        left_out = [name for name in self.names if name not in self.scored]
        return f"Not scored, since the model has not learned them: {', '.join(left_out)}." if left_out else None

    def prediction(self, result: Result) -> Prediction:
        predicted = NamedMap.of(result)
        overlaps = {value: result.layer(name) for value, name in result.labels.items() if name in self.overlapping}
        return Prediction.of(predicted, self.dataset.structures, self.names, overlaps)

    def pairs(self, prediction: Prediction, labels: Labels) -> Iterator[Pair]:
        return named_pairs(prediction, labels, self.dataset.structures, self.scored)


def evaluate_model(predictor: Predictor, dataset: Dataset, tolerance_mm: float, progress: Progress) -> Evaluation:
    """Structures that the scans' family has never learned are left out."""
    matching = LabelMatching.of(predictor, dataset)
    if matching.note:
        progress.say(matching.note)
    return _evaluate(
        dataset, matching.scored, lambda _, scan: matching.prediction(predictor.predict(scan)), tolerance_mm, progress
    )


def evaluate_masks(folder: Path, dataset: Dataset, tolerance_mm: float, progress: Progress) -> Evaluation:
    """Masks are matched by label value or, where `predict` made them and the data has names, by name."""
    names = [str(structure) for structure in dataset.structures]
    is_named = all(structure.name for structure in dataset.structures)
    manifest = Manifest.read(folder)
    written = manifest.masks if manifest else {}
    label_maps = {Path(name): outcome for name, outcome in written.items() if not outcome.masks}
    outcomes = {stem(path): outcome for path, outcome in label_maps.items() if not is_segments_name(path)}
    namesakes = _namesakes(manifest) if manifest else {}

    def read(case: Case, scan: Scan) -> NamedMap:
        if namesakes and (own := namesakes.get(Identity(Input(case.images, case.name)).input_sha256)):
            if not own.output:
                raise DataError(f"{folder}: no mask for {case.name}, since its scan was not segmented.")
            case = replace(case, name=own.name + case.name.removeprefix(case.series_name))
        voxels, outcome = read_prediction(dataset, case, scan, folder), outcomes.get(case.name)
        return NamedMap(voxels, outcome.labels, outcome.parents) if outcome else NamedMap(voxels, {}, {})

    def stored(case: Case, scan: Scan) -> Prediction:
        predicted = read(case, scan)
        if is_named and any((by_name := Prediction.of(predicted, dataset.structures, names)).counted):
            return by_name
        return Prediction(predicted.voxels, [structure.members for structure in dataset.structures])

    legend = next((outcomes[case.name].labels for case in dataset.cases if case.name in outcomes), None)
    if legend and not any(structure.colour for structure in dataset.structures):
        check_numbering(dataset, [s.name or legend.get(s.value, str(s)) for s in dataset.structures], read, "the model")
    evaluation = _evaluate(dataset, names, stored, tolerance_mm, progress)
    if len(evaluation.failures) == len(dataset.cases):
        first = next(iter(evaluation.failures.values()))
        raise DataError(f"{folder}: neither a model, nor masks that can be scored against {dataset.root}. {first}")
    return evaluation


def _namesakes(manifest: Manifest) -> dict[str | None, Outcome]:
    """The outcomes of different scans that share a file name, by content. Only one of them has its mask under it."""
    scans = {each.input_sha256: each for each in (*manifest.earlier, *manifest.cases) if each.input_sha256}
    counts = Counter(Path(each.input).name for each in scans.values())
    return {digest: each for digest, each in scans.items() if counts[Path(each.input).name] > 1}


def _evaluate(
    dataset: Dataset, names: Sequence[str | None], source: Source, tolerance_mm: float, progress: Progress
) -> Evaluation:
    """A case with no prediction is scored as an empty one, so that failing never raises a mean."""
    scores, failures = [], {}
    with progress.task("Scoring") as update:
        loads = zip(dataset.cases, read_each(dataset.load, dataset.cases, 1), strict=True)
        for done, (case, loaded) in enumerate(loads):
            update(done / len(dataset.cases), f"{done} of {len(dataset.cases)} cases")
            if isinstance(loaded, DataError):
                failures[case.name] = str(loaded)
                continue
            scan, labels = loaded
            try:
                with as_data_error(case.name):
                    prediction = source(case, scan)
            except DataError as error:
                failures[case.name] = str(error)
                prediction = Prediction.empty(labels)
            pairs = named_pairs(prediction, labels, dataset.structures, names)
            scores += score_pairs(case.name, scan, pairs, tolerance_mm)
    return Evaluation(tuple(scores), failures, tolerance_mm)


def score_pairs(case: str, scan: Scan, pairs: Iterable[Pair], tolerance_mm: float) -> list[Score]:
    spacing_mm = None if scan.is_2d else scan.geometry.spacing_mm
    return [score(case, *pair, spacing_mm, tolerance_mm) for pair in pairs]


def _serving(predictor: Predictor, dataset: Dataset) -> Sequence[Expert]:
    """The experts of the family that the first few scans go to, or come nearest."""
    if predictor.expert:
        return [predictor.expert]
    loads = read_each(dataset.load, dataset.cases[:_ROUTED_FOR_NAMES], 1)
    votes = Counter(predictor.router.route(loaded[0]).family for loaded in loads if not isinstance(loaded, DataError))
    model = predictor.cache.model
    return model.family(votes.most_common(1)[0][0]) if votes else model.experts


def _names(dataset: Dataset, experts: Sequence[Expert]) -> list[str]:
    """Unnamed labels mean what they did in the one expert's data that fits them best, or in the family's maps."""
    legends: list[Mapping[int | str, str]] = [{s.mark: s.name for s in expert.structures} for expert in experts]
    if not any(structure.colour for structure in dataset.structures):  # a family's maps have no colours
        legends.append({s.value: s.name for expert in experts for s in expert.structures})
    fits: dict[tuple[str | None, ...], tuple[int, int]] = {}
    for legend in legends:
        meaning = tuple(structure.name or structure.name_in(legend) for structure in dataset.structures)
        fit = meaning.count(None), len(set(legend.values()) - set(meaning))
        fits[meaning] = min(fit, fits.get(meaning, fit))
    best = [meaning for meaning, fit in fits.items() if fit == min(fits.values())]
    if len(best) > 1:
        meanings = " or ".join(", ".join(filter(None, meaning)) for meaning in best)
        raise UnmatchedError(
            dataset.root, f"its labels have no names, and could be {meanings}.", "Give --label or --expert."
        )
    return [name or str(structure) for name, structure in zip(best[0], dataset.structures, strict=True)]
