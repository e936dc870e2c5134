"""Checking that labels without names are numbered in the order that the model assumes.

Unnamed labels are matched with a model's structures by their values, and another data set may number the same
structures in another order. The model's predictions on a few cases show which value is which.
"""

import shlex
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from graftseg.datasets import Case, Dataset, Labels, Structure
from graftseg.evaluation.pairs import NamedMap
from graftseg.labels.hierarchy import within
from graftseg.labels.names import name_key
from graftseg.labels.runs import distinct
from graftseg.runtime.errors import DataError, GraftsegError
from graftseg.scans import Scan

if TYPE_CHECKING:  # Scoring a folder of masks needs no torch.
    from graftseg.inference.predictor import Predictor

_CASES_PER_LABEL, _MAX_CASES = 3, 12
# One clear match decides a label. Weak matches count only if every label that would be renamed has one.
_CLEAR_DICE, _WEAK_DICE, _NEGLIGIBLE_DICE = 60, 25, 5
_MIN_DICE_RATIO = 4  # Another structure has to match this many times better than the assumed one.

Predict = Callable[[Case, Scan], NamedMap]
"""A function that returns a case's prediction, or raises DataError."""


def check_against_model(dataset: Dataset, names: Sequence[str], predictor: Predictor) -> None:
    """Run `check_numbering` on the predictions of a model or of one of its experts."""
    who = f"'{predictor.expert.name}'" if predictor.expert else "the model"
    check_numbering(dataset, names, lambda _, scan: NamedMap.of(predictor.predict(scan)), who)


def check_numbering(dataset: Dataset, names: Sequence[str], predict: Predict, predicted_by: str) -> None:
    """Raise GraftsegError, with the `--label` options that correct it, if an unnamed label is another structure.

    `names` are the assumed names of the data's structures. Predictions that are merely poor match no other
    structure either, and raise nothing.
    """
    assumed = {s: name for s, name in zip(dataset.structures, names, strict=True) if not s.name}
    scores = _mean_dice(dataset, assumed, predict) if assumed else {}
    if not scores:
        return
    best = _best_names(scores, assumed)
    renamed = [s for s in best if best[s] != assumed[s]]
    dice = {s: scores[s].get(name, 0) for s in renamed if (name := best[s])}
    wrong = [s for s in dice if dice[s] >= max(_WEAK_DICE, _MIN_DICE_RATIO * scores[s].get(assumed[s], 0))]
    if not (any(dice[s] >= _CLEAR_DICE for s in wrong) or len(wrong) == len(renamed) > 1):
        return
    found = "; ".join(
        f"label {s.value} would be read as {assumed[s]}, but matches {best[s]} (Dice {dice[s]:.0f})" for s in wrong
    )
    raise GraftsegError(
        f"{dataset.root}: its labels have no names, and are numbered in another order than the structures that "
        f"{predicted_by} finds there: {found}. Name them in a dataset.json, or add: {_options(assumed, best, scores)}"
    )


def _mean_dice(
    dataset: Dataset, assumed: Mapping[Structure, str], predict: Predict
) -> dict[Structure, dict[str, float]]:
    """Return each unnamed label's mean Dice with each predicted structure that no named label stands for."""
    taken = {name_key(structure.name) for structure in dataset.structures if structure.name}
    seen: dict[Structure, list[dict[str, float]]] = defaultdict(list)

    def is_undecided(structure: Structure) -> bool:
        cases = seen.get(structure, [])
        return len(cases) < _CASES_PER_LABEL and all(case.get(assumed[structure], 0) < _CLEAR_DICE for case in cases)

    for case in dataset.cases[:_MAX_CASES]:
        try:
            scan, labels = dataset.load(case)
            labelled = dataset.structures_in(distinct(labels.values))
            present = [structure for structure in assumed if structure in labelled]
            if not any(map(is_undecided, present)):
                continue
            predicted = predict(case, scan)
        except DataError:  # Whatever reads the data next reports the fault.
            continue
        for structure in present:
            dice = _dice(structure, labels, predicted)
            seen[structure].append({name: dice[name] for name in dice if name_key(name) not in taken})
        if not any(map(is_undecided, assumed)):
            break
    columns = dict.fromkeys(name for cases in seen.values() for case in cases for name in case)
    return {s: {name: fmean(case.get(name, 0) for case in cases) for name in columns} for s, cases in seen.items()}


def _dice(structure: Structure, labels: Labels, predicted: NamedMap) -> dict[str, float]:
    """Return a label's Dice with each predicted structure, with or without its nested ones, whichever is higher."""
    values, names = list(predicted.labels), list(predicted.labels.values())
    inside = predicted.voxels[np.isin(labels.values, list(structure.members), kind="sort")]
    found = predicted.voxels[predicted.voxels > 0]
    shared, sizes = (np.array([np.count_nonzero(each == value) for value in values]) for each in (inside, found))
    return {
        name: max(
            float(200 * shared[parts].sum() / (sizes[parts].sum() + len(inside)))
            for parts in (np.equal(names, name), np.array(within(name, names, predicted.parents)))
        )
        for name in names
    }


def _best_names(
    scores: Mapping[Structure, Mapping[str, float]], assumed: Mapping[Structure, str]
) -> dict[Structure, str | None]:
    """Return the one-to-one matching with the highest total Dice. A label that matches no structure gets None."""
    from scipy.optimize import linear_sum_assignment

    columns = list(dict.fromkeys([*(name for row in scores.values() for name in row), *(assumed[s] for s in scores)]))
    gains = [
        [row.get(name, 0) + _NEGLIGIBLE_DICE * (name == assumed[s]) for name in columns] for s, row in scores.items()
    ]
    best: dict[Structure, str | None] = dict.fromkeys(scores)
    for row, column in zip(*linear_sum_assignment(gains, maximize=True), strict=True):
        if gains[row][column] >= _NEGLIGIBLE_DICE:
            best[list(scores)[row]] = columns[column]
    return best


def _options(
    assumed: Mapping[Structure, str],
    best: Mapping[Structure, str | None],
    scores: Mapping[Structure, Mapping[str, float]],
) -> str:
    """Return a `--label` option for each unnamed label that the model knows, with NAME where only the user can tell."""
    known = {name for row in scores.values() for name in row}
    names = {s: best.get(s, None if name in best.values() else name) for s, name in assumed.items()}
    pairs = (f"{s.value}={name or 'NAME'}" for s, name in names.items() if name is None or name in known)
    return " ".join(f"--label {shlex.quote(pair)}" for pair in pairs)
