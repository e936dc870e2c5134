"""Structures that a data set declares, but that few or none of its training cases label."""

import json

import numpy as np
from variants import HEART, derive

import graftseg
from graftseg import Model
from graftseg.config.budget import Budget
from graftseg.config.training import ReadingSettings
from graftseg.datasets import open_dataset, split
from graftseg.runtime.progress import Progress
from graftseg.training.cases import LabelledCases


def _with_spot_in(case, hearts, folder):
    """Copy the data with a fourth structure, which only this case labels."""
    names = iter(sorted(path.name.removesuffix(".nii.gz") for path in (hearts / "labelsTr").iterdir()))

    def change(image, labels):
        return image, np.where((np.indices(labels.shape)[:2].max(0) < 6) & (next(names) == case), 4, labels)

    return derive(hearts, folder, HEART | {"spot": 4}, change)


def test_a_structure_that_no_case_labels_is_left_out_and_can_be_learned_later(hearts, heart_scan, tmp_path, capsys):
    left = derive(hearts, tmp_path / "left", HEART, lambda image, labels: (image, labels * (labels > 1)))
    right = derive(hearts, tmp_path / "right", HEART, lambda image, labels: (image, labels == 1))
    assert "No case holds right_ventricle. `learn` leaves it out." in graftseg.check(left).notes
    model = Model(tmp_path / "m")
    assert [s.name for s in model.learn(left, name="left", steps=1).structures] == ["myocardium", "left_ventricle"]
    assert "no training case labels it: right_ventricle." in capsys.readouterr().err
    assert [(s.name, s.value) for s in model.learn(right, name="right", steps=1).structures] == [("right_ventricle", 1)]
    assert model.predict(heart_scan).experts == ("left", "right")


def test_adapt_leaves_out_what_its_source_does_not_label(model, hearts, cts, tmp_path):
    source = derive(hearts, tmp_path / "source", HEART | {"aorta": 4})
    (recipe := tmp_path / "any.toml").write_text("[adaptation]\nleast_quality = 0")
    expert = model.adapt(source=source, target=cts / "imagesTr", name="ct", steps=1, recipe=recipe)
    assert [structure.name for structure in expert.structures] == list(HEART)


def test_a_structure_that_only_a_held_out_case_labels_is_learned_from_that_case(hearts, tmp_path):
    (case,) = split(open_dataset(hearts)).validation
    expert = Model(tmp_path / "m", quiet=True).learn(
        _with_spot_in(case.name, hearts, tmp_path / "d"), name="a", steps=1
    )
    assert expert.structures[-1].name == "spot" and expert.structures[-1].prior


def test_a_structure_that_only_the_users_validation_cases_label_is_left_out(hearts, tmp_path):
    *train, validation = (case.name for case in open_dataset(hearts).cases)
    data = _with_spot_in(validation, hearts, tmp_path / "data")
    (data / "splits_final.json").write_text(json.dumps([{"train": train, "val": [validation]}]))
    assert "No training case in splits_final.json labels spot, so `learn` leaves it out." in graftseg.check(data).notes
    expert = Model(tmp_path / "m", quiet=True).learn(data, name="a", steps=1)
    assert [s.name for s in expert.structures] == list(HEART) == list(expert.training.validation_dice)


def test_the_one_case_of_a_rare_structure_is_read_even_if_others_are_not(hearts, tmp_path):
    last = LabelledCases.open(hearts, {}, ReadingSettings(), 1).training_cases[-1].name
    cases = LabelledCases.open(_with_spot_in(last, hearts, tmp_path / "data"), {}, ReadingSettings(), 1)
    cases = cases.with_labelled_structures(Budget(None, 1, 0), Progress(True))
    assert len(cases.dataset.structures) == 4 and last in [case.name for case in cases.cases[: cases.needed]]
