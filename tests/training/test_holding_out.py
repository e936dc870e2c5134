"""Held-out cases are scored and then trained on, and a run that learned nothing is not stored."""

import json
import shutil

import pytest

from graftseg import GraftsegError, Model
from graftseg.transforms.sampling import Sampler


@pytest.fixture
def sampled(monkeypatch):
    """The cached cases that training batches were sampled from."""
    seen, pick = set(), Sampler._pick

    def noted(sampler):
        picked = pick(sampler)
        seen.update([picked[0].offset] * bool(sampler.plan.augmentation.intensity))
        return picked

    monkeypatch.setattr(Sampler, "_pick", noted)
    return seen


def test_every_case_is_trained_on_and_the_record_says_which_weights_were_scored(hearts, tmp_path, sampled):
    training = Model(tmp_path / "m", quiet=True).learn(hearts, name="heart", steps=20).training
    assert (len(sampled), training.cases, training.held_out_cases, training.scored_cases) == (10, 10, 1, 1)
    assert 0 < training.scored_step < 20 and len(training.validation_dice) == 3


def test_the_validation_cases_of_a_given_split_are_never_trained_on(hearts, tmp_path, sampled):
    data, names = shutil.copytree(hearts, tmp_path / "data"), [f"heart_1{number:02d}" for number in range(10)]
    (data / "splits_final.json").write_text(json.dumps([{"train": names[:7], "val": names[7:]}]))
    training = Model(tmp_path / "m", quiet=True).learn(data, name="heart", steps=20).training
    assert (len(sampled), training.cases, training.scored_cases, training.scored_step) == (7, 7, 3, None)


def test_settings_decide_when_held_out_cases_join_the_training_and_how_often_the_curve_is_recorded(moles, tmp_path):
    settings = {"join_between": "[0.5, 0.5]", "curve_points": 3, "steps_between_points": 0, "validation_crops": 1}
    training = Model(tmp_path / "m", quiet=True).learn(moles, name="mole", steps=6, settings=settings).training
    assert (training.scored_step, [point.step for point in training.curve]) == (3, [2, 4, 6])


def _mispaired(source, folder, masks):
    paths = sorted(shutil.copytree(source, folder).glob(f"{masks}/*"))
    contents = [path.read_bytes() for path in paths]
    for path, content in zip(paths, contents[1:] + contents[:1], strict=True):
        path.write_bytes(content)
    return folder


def test_masks_of_other_volumes_are_refused_with_the_causes_and_the_way_to_keep_them(hearts, tmp_path):
    with pytest.raises(GraftsegError, match=r"Nothing was learned.*wrong images.*--force"):
        Model(tmp_path / "m", quiet=True).learn(_mispaired(hearts, tmp_path / "data", "labelsTr"), name="x", steps=50)
    assert not (tmp_path / "m").exists()


def test_an_expert_that_is_kept_by_force_marks_its_masks(moles, new_moles, tmp_path):
    model = Model(tmp_path / "m", quiet=True)
    model.learn(_mispaired(moles, tmp_path / "data", "masks"), name="mole", steps=50, force=True)
    assert "low_quality" in {each.reason for each in model.predict(next(new_moles.glob("images/*"))).review}
