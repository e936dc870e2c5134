"""Split a data set into training and validation cases."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from graftseg.datasets.cases import Case
from graftseg.datasets.dataset import Dataset
from graftseg.datasets.declaration import read_json
from graftseg.datasets.filenames import file_key
from graftseg.datasets.patients import MIN_PATIENTS
from graftseg.runtime.errors import DataError

SPLITS_FILE = "splits_final.json"


@dataclass(frozen=True)
class Split:
    train: tuple[Case, ...]
    validation: tuple[Case, ...]


def has_given_split(dataset: Dataset) -> bool:
    """Return whether the user chose the validation cases, which are then never trained on."""
    return (dataset.root / SPLITS_FILE).exists()


def split(dataset: Dataset, seed: int = 0, share: float = 0.1, most_patients: int = 20) -> Split:
    """Return fold 0 of the set's splits_final.json, or else hold out all the cases of this `share` of the patients."""
    if has_given_split(dataset):
        return _given_split(dataset, dataset.root / SPLITS_FILE)
    patients = {case.patient for case in dataset.cases}
    count = min(max(round(share * len(patients)), 1), most_patients)
    # Ranking by a hash gives the same split in every release, and nearly the same when cases are added.
    ranked = sorted(patients, key=lambda patient: hashlib.sha256(ascii((seed, patient)).encode()).digest())
    held_out = set(ranked[:count] if len(patients) >= MIN_PATIENTS else ())
    return Split(
        tuple(case for case in dataset.cases if case.patient not in held_out),
        tuple(case for case in dataset.cases if case.patient in held_out),
    )


def _given_split(dataset: Dataset, path: Path) -> Split:
    match read_json(path):
        case [{"train": [_, *_] as train_names, "val": list(validation_names)}, *_]:
            train = {file_key(str(name)) for name in train_names}
            validation = {file_key(str(name)) for name in validation_names}
        case _:
            raise DataError(f'{path}: expected a list of folds, as in [{{"train": ["a"], "val": ["b"]}}].')
    known = {file_key(case.series_name) for case in dataset.cases}
    problems = [
        f"{path}: fold 0 has {len(names)} cases that {fault}, such as {min(names)!r}. Correct or remove it."
        for names, fault in (
            ((train | validation) - known, "are not in the data set"),
            (train & validation, "are in both train and val"),
        )
        if names
    ]
    if problems:
        raise DataError(problems)
    return Split(
        tuple(case for case in dataset.cases if file_key(case.series_name) in train),
        tuple(case for case in dataset.cases if file_key(case.series_name) in validation),
    )
