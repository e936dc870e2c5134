"""Which structure a label value stands for, and structures that are declared but never labelled."""

import json
import re
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from variants import HEART, derive, voxels, write_livers

import graftseg
from graftseg import GraftsegError, Model
from graftseg.config.budget import Budget
from graftseg.datasets import open_dataset, split
from graftseg.runtime.progress import Progress

SETTLED = "--label 1=left_ventricle --label 2=myocardium --label 3=right_ventricle"
REVERSED = {1: "left_ventricle", 2: "myocardium", 3: "right_ventricle"}


def _unnamed(source, folder, change):
    (derive(source, folder, {}, change) / "dataset.json").unlink()
    return folder


def _reversed(image, labels):
    return image, np.choose(labels, [0, 3, 2, 1])


@pytest.fixture(scope="module")
def renumbered(tmp_path_factory, new_hearts):
    return _unnamed(new_hearts, tmp_path_factory.mktemp("renumbered"), _reversed)


def _with_spot_in(case, hearts, folder):
    """A fourth structure, which one case alone labels."""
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
    last = Reader.open(hearts, {}, 1).training_cases[-1].name
    reader = Reader.open(_with_spot_in(last, hearts, tmp_path / "data"), {}, 1)
    reader = reader.with_labelled_structures(Budget(None, 1, 0), Progress(True))
    assert len(reader.dataset.structures) == 4 and last in [case.name for case in reader.cases[: reader.needed]]


def test_replacing_with_labels_in_another_order_stops_with_the_options_that_settle_it(model, renumbered, cts):
    with pytest.raises(GraftsegError, match=f"label 1 would be read as right_ventricle.*{SETTLED}$"):
        model.learn(renumbered, name="other", replaces="heart", steps=1)
    with pytest.raises(GraftsegError, match=SETTLED):
        model.adapt(source=renumbered, target=cts / "imagesTr", name="other", replaces="heart", steps=1)
    model.learn(renumbered, name="other", replaces="heart", labels=REVERSED, steps=1)
    assert model.evaluate(renumbered, labels=REVERSED, expert="other").dice > 60


@pytest.mark.parametrize(
    ("values", "named", "options"),
    [
        ([0, 0, 0, 1], {}, "--label 1=left_ventricle"),
        ([0, 1, 2, 7], {}, "--label 1=right_ventricle --label 2=myocardium --label 7=left_ventricle"),
        ([0, 2, 3, 1], {}, "--label 1=left_ventricle --label 2=right_ventricle --label 3=myocardium"),
        ([0, 3, 2, 1], {1: "left_ventricle"}, "--label 2=myocardium --label 3=right_ventricle"),
    ],
    ids=["one structure", "another value", "rotated", "partly named"],
)
def test_evaluate_finds_any_other_numbering(values, named, options, heart_model, new_hearts, tmp_path):
    data = _unnamed(new_hearts, tmp_path, lambda image, labels: (image, np.choose(labels, values)))
    with pytest.raises(GraftsegError, match=f"add: {options}$"):
        heart_model.evaluate(data, labels=named)


def test_the_report_and_a_folder_of_masks_get_the_same_check(heart_model, renumbered, new_moles, tmp_path):
    with pytest.raises(GraftsegError, match=SETTLED):
        heart_model.report(tmp_path / "report.html", renumbered)
    heart_model.report(tmp_path / "report.html", [renumbered, new_moles], labels=REVERSED)
    dice = heart_model.evaluate(renumbered, labels=REVERSED).dice
    assert dice > 75 and re.search(rf"\b{dice:.1f}\b", (tmp_path / "report.html").read_text())
    heart_model.predict_files(renumbered / "imagesTr", tmp_path / "masks")
    with pytest.raises(GraftsegError, match=SETTLED):
        graftseg.evaluate_masks(tmp_path / "masks", renumbered, quiet=True)
    assert graftseg.evaluate_masks(tmp_path / "masks", renumbered, labels=REVERSED, quiet=True).dice == dice


def test_poor_predictions_and_labels_that_the_user_named_stop_nothing(
    heart_model, new_hearts, cts, renumbered, tmp_path
):
    inverted = _unnamed(new_hearts, tmp_path / "inverted", lambda image, labels: (image.max() - image, labels))
    other_modality = _unnamed(cts, tmp_path / "ct", lambda image, labels: (image, labels))
    assert heart_model.evaluate(inverted, expert="heart").dice < 50
    assert len(heart_model.evaluate(other_modality, expert="heart").structures) == 3
    assert heart_model.evaluate(renumbered, labels={value: name for name, value in HEART.items()}).dice < 50


def test_the_stored_validation_dice_is_what_evaluate_gives(tmp_path):
    """Each structure has its own mask, and the liver's includes the tumours."""
    livers, data = write_livers(tmp_path / "livers", 10, seed=0), tmp_path / "data"
    for file in (livers / "labelsTr").iterdir():
        name, labels = file.name.removesuffix(".nii.gz"), voxels(file)
        (data / name / "segmentations").mkdir(parents=True)
        shutil.copy(livers / "imagesTr" / f"{name}_0000.nii.gz", data / name / "ct.nii.gz")
        for structure, mask in (("liver", labels > 0), ("tumour", labels == 2)):
            image = nib.Nifti1Image(mask.astype(np.uint8), nib.load(file).affine)
            nib.save(image, data / name / "segmentations" / f"{structure}.nii.gz")
    names = [f"liver_{number:02d}" for number in range(10)]
    (data / "splits_final.json").write_text(json.dumps([{"train": names[2:], "val": names[1:2]}]))
    model = Model(shutil.copytree(Path(__file__).parents[1] / "fixtures/format-2/model", tmp_path / "m"), quiet=True)
    expert = model.learn(data, name="again", replaces="tumour", steps=1)
    scores = {s.structure: s.dice for s in model.evaluate(data, expert="again").scores if s.case == names[1]}
    assert expert.parents == {"tumour": "liver"} and scores["tumour"] > 30
    assert expert.training.validation_dice == pytest.approx(scores, abs=0.01)
