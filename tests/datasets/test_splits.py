import json

import pytest

from graftseg.datasets import Case, Dataset, split
from graftseg.datasets.masks.legend import Legend
from graftseg.datasets.patients import infer_patients
from graftseg.runtime.errors import DataError


def dataset_of(root, patients):
    cases = tuple(Case(f"{p}_{n}", (), (), str(p)) for p in range(patients) for n in range(2))
    return Dataset(root, "CSV", cases, (), (), Legend((), {}))


@pytest.mark.parametrize(
    "pattern",
    [
        "patient{0:03d}_frame{1:02d}",
        "Patient {0} anything{1}",
        "liver_{0:02d}_scan{1}",
        "sub-x{0}y_ses-{1}_T1w",
        "case{0}slice{1}",
        "{0:03d}_{1}",
        "Study2021-{0:05d}-{1:03d}",
        "{2}_slice{1}",
        "eye{0}_{3}",
    ],
)
def test_the_cases_of_one_patient_are_recognised(pattern):
    names = [pattern.format(p, n, "abcdef"[p], ("left", "right")[n]) for p in range(6) for n in range(2)]
    patients = infer_patients(names)
    assert patients[::2] == patients[1::2] and len(set(patients)) == 6


@pytest.mark.parametrize(
    "pattern", ["SKIN_{:07d}", "organ_{:02d}", "Study2021_{:05d}", "ct_slice{}", "t2_scan{}", "scan_{}", "{}"]
)
def test_numbered_cases_are_a_patient_each(pattern):
    assert len(set(infer_patients([pattern.format(number) for number in range(12)]))) == 12


def test_a_few_patients_with_many_slices_stay_few():
    assert len(set(infer_patients([f"case{p}_slice{n}" for p in range(2) for n in range(9)]))) == 2


@pytest.mark.parametrize(("patients", "held_out"), [(1, 0), (4, 0), (5, 1), (80, 8), (2500, 20)])
def test_about_a_tenth_of_the_patients_are_held_out_whole(tmp_path, patients, held_out):
    parts = split(dataset_of(tmp_path, patients))
    assert (len(parts.train), len(parts.validation)) == (2 * (patients - held_out), 2 * held_out)
    assert not {case.patient for case in parts.train} & {case.patient for case in parts.validation}


def test_the_seed_decides_the_split(tmp_path):
    dataset = dataset_of(tmp_path, 50)
    assert split(dataset, 1) == split(dataset, 1) != split(dataset, 2)


def test_fold_0_of_a_splits_file_is_honoured(tmp_path):
    folds = [{"train": ["0_0", "1_1"], "val": ["0_1"]}, {"train": ["0_1"], "val": ["0_0"]}]
    (tmp_path / "splits_final.json").write_text(json.dumps(folds))
    parts = split(dataset_of(tmp_path, 2))
    assert [[case.name for case in part] for part in (parts.train, parts.validation)] == [
        ["0_0", "1_1"],
        ["0_1"],
    ]


@pytest.mark.parametrize(
    ("folds", "cause"),
    [
        ([{"train": ["0_0"], "val": ["x"]}], "not in the data set"),
        ([{"train": ["0_0"], "val": ["0_0"]}], "both train and val"),
        ([{"train": [], "val": ["0_0"]}], "list of folds"),
        ({}, "list of folds"),
    ],
)
def test_a_faulty_splits_file_gets_its_cause(tmp_path, folds, cause):
    (tmp_path / "splits_final.json").write_text(json.dumps(folds))
    with pytest.raises(DataError, match=cause):
        split(dataset_of(tmp_path, 2))
