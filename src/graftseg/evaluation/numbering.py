"""Checking that labels without names are numbered as the model takes them to be.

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

if TYPE_CHECKING:  # scoring a folder of masks needs no torch
    from graftseg.inference.predictor import Predictor

_CASES_PER_LABEL, _MOST_CASES = 3, 12
# Dice in percent. A clear match settles one label. Weak ones count only where every label that moves has one.
_CLEAR, _WEAK, _NEGLIGIBLE = 60, 25, 5
_CONTRAST = 4  # how many times better than the assumed structure another has to match


Predict = Callable[[Case, Scan], NamedMap]
"""Gives a case's prediction, or raises DataError."""


def check_against_model(dataset: Dataset, names: Sequence[str], predictor: Predictor) -> None:
    """`check_numbering`, with the predictions of a model or of one of its experts."""
    who = f"'{predictor.expert.name}'" if predictor.expert else "the model"
    check_numbering(dataset, names, lambda _, scan: NamedMap.of(predictor.predict(scan)), who)


def check_numbering(dataset: Dataset, names: Sequence[str], predict: Predict, predicted_by: str) -> None:
    """Raise GraftsegError, with the `--label` options that settle it, if an unnamed label is another structure.

    `names` are what the data's structures are taken to be. Predictions that are merely poor match no other
    structure either, and raise nothing.
    """
    assumed = {s: name for s, name in zip(dataset.structures, names, strict=True) if not s.name}
    scores = _mean_dice(dataset, assumed, predict) if assumed else {}
    if not scores:
        return
    best = _best_names(scores, assumed)
    moved = [s for s in best if best[s] != assumed[s]]
    matches = {s: scores[s].get(name, 0) for s in moved if (name := best[s])}
    refuted = [s for s, dice in matches.items() if dice >= max(_WEAK, _CONTRAST * scores[s].get(assumed[s], 0))]
    if not (any(matches[s] >= _CLEAR for s in refuted) or len(refuted) == len(moved) > 1):
        return
    found = "; ".join(
        f"label {s.value} would be read as {assumed[s]}, but matches {best[s]} (Dice {matches[s]:.0f})" for s in refuted
    )
    raise GraftsegError(
        f"{dataset.root}: its labels have no names, and are numbered in another order than the structures that "
        f"{predicted_by} finds there: {found}. Name them in a dataset.json, or add: {_options(assumed, best, scores)}"
    )


def _mean_dice(
    dataset: Dataset, assumed: Mapping[Structure, str], predict: Predict
) -> dict[Structure, dict[str, float]]:
    """Each unnamed label's Dice with each predicted structure that no named label stands for."""
    taken = {name_key(structure.name) for structure in dataset.structures if structure.name}
    seen: dict[Structure, list[dict[str, float]]] = defaultdict(list)

    def is_open(structure: Structure) -> bool:
        cases = seen.get(structure, [])
        return len(cases) < _CASES_PER_LABEL and all(case.get(assumed[structure], 0) < _CLEAR for case in cases)

    for case in dataset.cases[:_MOST_CASES]:
        try:
            scan, labels = dataset.load(case)
            labelled = dataset.holding(distinct(labels.values))
            held = [structure for structure in assumed if structure in labelled]
            if not any(map(is_open, held)):
                continue
            predicted = predict(case, scan)
        except DataError:  # whatever reads the data next reports it
            continue
        for structure in held:
            dice = _dice(structure, labels, predicted)
            seen[structure].append({name: dice[name] for name in dice if name_key(name) not in taken})
        if not any(map(is_open, assumed)):
            break
    columns = dict.fromkeys(name for cases in seen.values() for case in cases for name in case)
    return {s: {name: fmean(case.get(name, 0) for case in cases) for name in columns} for s, cases in seen.items()}


def _dice(structure: Structure, labels: Labels, predicted: NamedMap) -> dict[str, float]:
    """With each predicted structure, alone or with what is nested in it, whichever fits the label better."""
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
    """The one-to-one matching with the most Dice. None for a label that loses its name and matches no other."""
    from scipy.optimize import linear_sum_assignment

    columns = list(dict.fromkeys([*(name for row in scores.values() for name in row), *(assumed[s] for s in scores)]))
    gains = [[row.get(name, 0) + _NEGLIGIBLE * (name == assumed[s]) for name in columns] for s, row in scores.items()]
    best: dict[Structure, str | None] = dict.fromkeys(scores)
    for row, column in zip(*linear_sum_assignment(gains, maximize=True), strict=True):
        if gains[row][column] >= _NEGLIGIBLE:
            best[list(scores)[row]] = columns[column]
    return best


def _options(
    assumed: Mapping[Structure, str],
    best: Mapping[Structure, str | None],
    scores: Mapping[Structure, Mapping[str, float]],
) -> str:
    """For each unnamed label that is one of the model's structures. NAME stands where only the user can tell."""
    known = {name for row in scores.values() for name in row}
    names = {s: best.get(s, None if name in best.values() else name) for s, name in assumed.items()}
    pairs = (f"{s.value}={name or 'NAME'}" for s, name in names.items() if name is None or name in known)
    return " ".join(f"--label {shlex.quote(pair)}" for pair in pairs)
