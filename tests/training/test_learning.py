import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
from PIL import Image
from variants import HEART, derive

from graftseg import DataError, GraftsegError, Model, ModelError
from graftseg.config.budget import Budget
from graftseg.store.writing import writing


def test_both_tasks_are_really_learned(clinic, new_hearts, new_moles):
    assert clinic.evaluate(new_hearts).dice > 80
    assert clinic.evaluate(new_moles).dice > 88
    training = clinic.info()["experts"][0]["training"]
    assert (training["cases"], training["held_out_cases"], training["scored_cases"]) == (10, 1, 1)
    assert list(training["validation_dice"]) == list(HEART)
    assert min(training["validation_dice"].values()) > 70


def test_steps_and_seed_repeat_exactly_and_leave_the_callers_state_alone(moles, tmp_path):
    state, threads = torch.random.get_rng_state(), torch.get_num_threads()
    first, again, other = (
        Model(tmp_path / str(run), threads=1, quiet=True).learn(moles, name="mole", steps=4, seed=seed)
        for run, seed in enumerate((1, 1, 2))
    )
    assert first.weights == again.weights != other.weights
    assert first.acceptance == again.acceptance
    assert torch.equal(state, torch.random.get_rng_state()) and threads == torch.get_num_threads()


@pytest.fixture
def clock(monkeypatch):
    """A clock that moves only when it is read, by a set step."""

    def tick(seconds):
        readings = iter(range(10**9))
        monkeypatch.setattr(Budget, "elapsed_s", property(lambda _: next(readings) * seconds))

    return tick


def test_the_schedule_ends_within_the_minutes(moles, tmp_path, clock):
    clock(0.5)
    training = Model(tmp_path / "m", quiet=True).learn(moles, name="mole", minutes=1).training
    assert 55 <= training.seconds <= 60
    assert training.steps > 10


def test_data_that_cannot_be_read_in_time_is_sampled_and_the_user_told(moles, tmp_path, clock, capsys):
    clock(2.5)
    training = Model(tmp_path / "m").learn(moles, name="mole", minutes=1).training
    assert 5 <= training.cases + training.held_out_cases < 12
    assert "of 12 cases. More --minutes" in capsys.readouterr().err


def test_a_budget_too_short_to_train_stores_nothing(moles, tmp_path):
    with pytest.raises(GraftsegError, match="Give more --minutes"):
        Model(tmp_path / "new" / "m", quiet=True).learn(moles, name="mole", minutes=1e-6)
    assert not list(tmp_path.iterdir())


def test_a_given_split_is_honoured(hearts, tmp_path):
    data = shutil.copytree(hearts, tmp_path / "data")
    names = [f"heart_10{number}" for number in range(10)]
    (data / "splits_final.json").write_text(json.dumps([{"train": names[:4], "val": names[4:7]}]))
    training = Model(tmp_path / "m", quiet=True).learn(data, name="heart", steps=1).training
    assert (training.cases, training.held_out_cases) == (4, 3)


def test_one_case_is_enough(moles, tmp_path):
    for part, name in (("images", "mole_300.jpg"), ("masks", "mole_300.png")):
        (tmp_path / "data" / part).mkdir(parents=True)
        shutil.copy(moles / part / name, tmp_path / "data" / part)
    model = Model(tmp_path / "m", quiet=True)
    model.learn(tmp_path / "data", name="mole", steps=2, labels={1: "Naevus"})
    assert model.predict(moles / "images" / "mole_300.jpg").labels == {1: "Naevus"}


def test_channels_and_sparse_label_values_are_learned(hearts, new_hearts, tmp_path):
    rng = np.random.default_rng(0)

    def hidden_in_last_channel(image, labels):
        noise = rng.normal(size=(*image.shape, 3)).astype(np.float32)
        return np.concatenate([noise, image[..., None]], -1), np.array([0, 0, 205, 820])[labels]

    train, test = (
        derive(data, tmp_path / data.name, {"wall": 205, "cavity": 820}, hidden_in_last_channel, "abcd")
        for data in (hearts, new_hearts)
    )
    model = Model(tmp_path / "m", quiet=True)
    model.learn(train, name="heart", steps=100)
    outcomes = model.predict_files(test / "imagesTr", tmp_path / "out")
    assert [outcome.output for outcome in outcomes] == [f"heart_20{number}.nii.gz" for number in range(3)]
    assert set(np.unique(nib.load(tmp_path / "out" / "heart_200.nii.gz").dataobj)) == {0, 205, 820}
    assert model.evaluate(test).dice > 70


def test_regions_are_learned_as_nested_structures(hearts, heart_scan, tmp_path):
    data = derive(hearts, tmp_path / "data", {"whole": [1, 2, 3], "cavity": 3})
    model = Model(tmp_path / "m", quiet=True)
    expert = model.learn(data, name="heart", steps=60)
    assert expert.parents == {"cavity": "whole"}
    assert min(expert.training.validation_dice.values()) > 75
    result = model.predict(heart_scan)
    assert result.structure("Whole")[result.structure("cavity")].all()


def test_every_problem_is_listed_before_training_and_nothing_changes(model, moles, tmp_path, contents):
    data, before = shutil.copytree(moles, tmp_path / "data"), contents(model.folder)
    (data / "images" / "mole_303.jpg").write_bytes(b"cut short")
    Image.new("L", (9, 7)).save(data / "masks" / "mole_305.png")
    for expected in (["mole_303", "mole_305"], ["mole_303", "mole_305", "mole_307"]):
        with pytest.raises(DataError) as raised:
            model.learn(data, name="mole", steps=1)
        assert len(raised.value.problems) == len(expected)
        assert all(name in str(raised.value) for name in expected)
        (data / "masks" / "mole_307.png").unlink(missing_ok=True)
    assert contents(model.folder) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "HEART"}, "already has an expert"),
        ({"name": " "}, "cannot name an expert"),
        ({"minutes": 1}, "not both"),
        ({"steps": 0}, "1 or more"),
        ({"steps": None, "minutes": float("nan")}, "above 0"),
        ({"seed": -1}, "--seed"),
        ({"extends": "lung"}, "no expert 'lung'"),
        ({"extends": "heart"}, "takes volumes"),
        ({"extends": "heart", "replaces": "heart"}, "not both"),
        ({"replaces": "heart", "recipe": "setr-moe"}, "cannot change"),
        ({"recipe": "fast"}, "default, large, setr-moe"),
    ],
)
def test_bad_options_are_named_and_nothing_changes(model, moles, contents, options, message):
    before = contents(model.folder)
    with pytest.raises(GraftsegError, match=message):
        model.learn(moles, **{"name": "mole", "steps": 1} | options)
    assert contents(model.folder) == before


def test_a_diverged_run_is_not_stored(model, moles, tmp_path):
    (tmp_path / "wild.toml").write_text("[schedule]\nlearning_rate = 1e30\nupdate_rate = 1e30")
    with pytest.raises(GraftsegError, match="diverged"):
        model.learn(moles, name="mole", steps=10, recipe=tmp_path / "wild.toml")
    assert model.experts == ["heart"]


def test_a_name_never_becomes_a_path(moles, tmp_path):
    model = Model(tmp_path / "m", quiet=True)
    model.learn(moles, name="../../größe: [b]", steps=1)
    assert model.experts == ["../../größe: [b]"]
    assert {path.parent.name for path in tmp_path.rglob("*.*")} == {"m", "experts", "backbones"}


def test_a_second_writer_is_told_at_once(model, moles, heart_scan):
    with writing(model.folder):
        with pytest.raises(ModelError, match="another command"):
            model.learn(moles, name="mole", steps=1)
        assert model.predict(heart_scan).status == "ok"


def test_a_folder_of_other_things_is_not_made_a_model(moles, model, contents):
    (model.folder / "model.json").unlink()
    for folder in (moles, model.folder):
        before = contents(folder)
        with pytest.raises(ModelError, match="not a model, and not empty"):
            Model(folder).learn(moles, name="mole", steps=1)
        assert contents(folder) == before


def test_the_papers_recipe_stacks_on_all_earlier_experts(hearts, moles, heart_scan, tmp_path):
    source = '{ name = "facebook/dinov2-small", revision = "ed25f3a31f01632728cabb09d1542f84ab7b0056", blocks = 1 }'
    (tmp_path / "small.toml").write_text(f'base = "setr-moe"\nbackbone = {source}\n[router]\nencoder = {source}')
    model = Model(tmp_path / "m", quiet=True)
    model.learn(hearts, name="heart", steps=3, recipe=tmp_path / "small.toml")
    second = model.learn(moles, name="mole", steps=3, recipe=tmp_path / "small.toml")
    assert (second.family, second.stacks_on, second.plan.batch) == ("mole", ("heart",), 16)
    assert model.predict(heart_scan).experts == ("heart",)
    assert len(list((model.folder / "backbones").iterdir())) == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_an_expert_learned_on_a_gpu_serves_on_a_cpu(hearts, new_hearts, tmp_path):
    Model(tmp_path / "m", device="cuda", quiet=True).learn(hearts, name="heart", steps=80)
    on_gpu, on_cpu = (Model(tmp_path / "m", device=device).evaluate(new_hearts).dice for device in ("cuda", "cpu"))
    assert on_gpu > 80 and on_cpu == pytest.approx(on_gpu, abs=0.5)


def test_learning_works_in_bf16(moles, tmp_path, monkeypatch):
    from graftseg.runtime.devices import Compute

    monkeypatch.setattr(Compute, "choose", lambda *_: Compute(torch.device("cpu"), torch.bfloat16, 2))
    training = Model(tmp_path / "m", quiet=True).learn(moles, name="mole", steps=3).training
    assert "bfloat16" in training.compute and 0 < training.curve[-1].loss < 5
