"""Scoring labelled data: against a model's predictions, or against a folder of masks."""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from graftseg.datasets import Case, Dataset, Input, Labels, read_each, read_prediction
from graftseg.evaluation.numbering import check_against_model, check_numbering
from graftseg.evaluation.pairs import NamedMap, Prediction, mask_pairs
from graftseg.labels.maps import Mask
from graftseg.labels.names import name_key
from graftseg.metrics import Evaluation, Score, score
from graftseg.outputs.identity import Identity
from graftseg.outputs.manifest import Manifest, Outcome
from graftseg.runtime.errors import DataError, GraftsegError, as_data_error
from graftseg.runtime.progress import Progress
from graftseg.scans import Scan, stem
from graftseg.scans.writing import is_segments_name
from graftseg.store.records import Expert

if TYPE_CHECKING:  # Scoring a folder of masks needs no torch.
    from graftseg.inference.predictor import Predictor
    from graftseg.inference.result import Result

_CASES_ROUTED = 7  # This many scans are routed to find the family that a data set belongs to.


class UnmatchedError(GraftsegError):
    """The data's labels cannot be matched with the model's structures. `cause` is the message without its advice."""

    def __init__(self, root: Path, cause: str, remedy: str) -> None:
        self.cause = cause
        super().__init__(f"{root}: {cause} {remedy}")


@dataclass(frozen=True)
class LabelMatching:
    """The correspondence between a data set's structures and a model's.

    `names` are the data's structures as the model calls them. `scored` repeats them, with None in place of those that
    the scans' family has never learned. `overlapping` names the structures that were learned as overlapping others.
    """

    dataset: Dataset
    names: Sequence[str]
    scored: Sequence[str | None]
    overlapping: Container[str] = ()

    @classmethod
    def of(cls, predictor: Predictor, dataset: Dataset) -> LabelMatching:
        """Match the structures, or raise GraftsegError if none match or the labels are misnumbered."""
        experts = _serving_experts(predictor, dataset)
        names = _structure_names(dataset, experts)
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

    def pairs(self, prediction: Prediction, labels: Labels) -> Iterator[tuple[str, Mask, Mask]]:
        """Yield the name, predicted mask and reference mask of each structure that is scored."""
        for index, predicted, reference in mask_pairs(prediction, labels, self.dataset.structures):
            if name := self.scored[index]:
                yield name, predicted, reference

    def score(self, case: str, scan: Scan, prediction: Prediction, labels: Labels, tolerance_mm: float) -> list[Score]:
        spacing_mm = None if scan.is_2d else scan.geometry.spacing_mm
        return [score(case, *pair, spacing_mm, tolerance_mm) for pair in self.pairs(prediction, labels)]


def evaluate_model(predictor: Predictor, dataset: Dataset, tolerance_mm: float, progress: Progress) -> Evaluation:
    """Score a model's predictions. Structures that the scans' family has never learned are left out."""
    matching = LabelMatching.of(predictor, dataset)
    if matching.note:
        progress.say(matching.note)
    return _evaluate(matching, lambda _, scan: matching.prediction(predictor.predict(scan)), tolerance_mm, progress)


def evaluate_masks(folder: Path, dataset: Dataset, tolerance_mm: float, progress: Progress) -> Evaluation:
    """Score a folder of masks, matched by label value or, if `predict` made them and the data has names, by name."""
    names = [str(structure) for structure in dataset.structures]
    is_named = all(structure.name for structure in dataset.structures)
    manifest = Manifest.read(folder)
    written = manifest.masks if manifest else {}
    label_maps = {Path(name): outcome for name, outcome in written.items() if not outcome.masks}
    outcomes = {stem(path): outcome for path, outcome in label_maps.items() if not is_segments_name(path)}
    same_named = _same_named_scans(manifest) if manifest else {}

    def read(case: Case, scan: Scan) -> NamedMap:
        if same_named and (own := same_named.get(Identity(Input(case.images, case.name)).input_sha256)):
            if not own.output:
                raise DataError(f"{folder}: no mask for {case.name}, since its scan was not segmented.")
            case = replace(case, name=own.name + case.name.removeprefix(case.series_name))
        voxels, outcome = read_prediction(dataset, case, scan, folder), outcomes.get(case.name)
        return NamedMap(voxels, outcome.labels, outcome.parents) if outcome else NamedMap(voxels, {}, {})

    def prediction(case: Case, scan: Scan) -> Prediction:
        predicted = read(case, scan)
        if is_named and any((by_name := Prediction.of(predicted, dataset.structures, names)).values):
            return by_name
        return Prediction(predicted.voxels, [structure.members for structure in dataset.structures])

    legend = next((outcomes[case.name].labels for case in dataset.cases if case.name in outcomes), None)
    if legend and not any(structure.colour for structure in dataset.structures):
        check_numbering(dataset, [s.name or legend.get(s.value, str(s)) for s in dataset.structures], read, "the model")
    evaluation = _evaluate(LabelMatching(dataset, names, names), prediction, tolerance_mm, progress)
    if len(evaluation.failures) == len(dataset.cases):
        first = next(iter(evaluation.failures.values()))
        raise DataError(f"{folder}: neither a model, nor masks that can be scored against {dataset.root}. {first}")
    return evaluation


def _same_named_scans(manifest: Manifest) -> dict[str | None, Outcome]:
    """Return the outcomes of different scans that share a file name, by checksum. Only one mask can have that name."""
    scans = {each.input_sha256: each for each in (*manifest.earlier, *manifest.cases) if each.input_sha256}
    counts = Counter(Path(each.input).name for each in scans.values())
    return {digest: each for digest, each in scans.items() if counts[Path(each.input).name] > 1}


def load_cases[Loaded](
    cases: Sequence[Case], load: Callable[[Case], Loaded], title: str, progress: Progress
) -> Iterator[tuple[Case, Loaded | DataError]]:
    """Yield each case with its content or the error in reading it, one at a time, and show the progress."""
    with progress.task(title) as update:
        for done, loaded in enumerate(read_each(load, cases, 1)):
            update(done / len(cases), f"{done} of {len(cases)} cases")
            yield cases[done], loaded


def _evaluate(
    matching: LabelMatching, predict: Callable[[Case, Scan], Prediction], tolerance_mm: float, progress: Progress
) -> Evaluation:
    """Score every case. One for which `predict` fails counts as an empty mask, so that failing never raises a mean."""
    scores, failures = [], {}
    for case, loaded in load_cases(matching.dataset.cases, matching.dataset.load, "Scoring", progress):
        if isinstance(loaded, DataError):
            failures[case.name] = str(loaded)
            continue
        scan, labels = loaded
        try:
            with as_data_error(case.name):
                prediction = predict(case, scan)
        except DataError as error:
            failures[case.name] = str(error)
            prediction = Prediction.empty(labels)
        scores += matching.score(case.name, scan, prediction, labels, tolerance_mm)
    return Evaluation(tuple(scores), failures, tolerance_mm)


def _serving_experts(predictor: Predictor, dataset: Dataset) -> Sequence[Expert]:
    """Return the experts of the family that most of the first few scans are routed to, or come nearest to."""
    if predictor.expert:
        return [predictor.expert]
    loads = read_each(dataset.load, dataset.cases[:_CASES_ROUTED], 1)
    votes = Counter(predictor.router.route(loaded[0]).family for loaded in loads if not isinstance(loaded, DataError))
    model = predictor.cache.model
    return model.family(votes.most_common(1)[0][0]) if votes else model.experts


def _structure_names(dataset: Dataset, experts: Sequence[Expert]) -> list[str]:
    """Return a name for each of the data's structures.

    Unnamed labels take their names from the legend that fits them best: that of one expert's training data, or that of
    the family's label maps.
    """
    legends: list[Mapping[int | str, str]] = [{s.mark: s.name for s in expert.structures} for expert in experts]
    if not any(structure.colour for structure in dataset.structures):  # A family's label maps have no colours.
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
