"""An interrupted `learn` or `adapt` resumes where it was."""

import os
import shutil

import pytest

from graftseg import Model, ModelError
from graftseg.store.writing import Writer
from graftseg.training import checkpoint
from graftseg.training.optimizers import Optimizer

FROM_THE_START = [0, 0.25, 0.5, 0.75]


@pytest.fixture
def checkpoints(tmp_path, monkeypatch, heart_model):
    """The checkpoints' files. One is written after every step."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(checkpoint, "EVERY_S", 0)
    return lambda: list(tmp_path.glob("cache/graftseg/*"))


@pytest.fixture
def steps(monkeypatch):
    """Each step that is taken. The third of all is interrupted."""
    taken, step = [], Optimizer.step

    def counted(optimizer, done):
        taken.append(done)
        if len(taken) == 3:
            raise KeyboardInterrupt
        step(optimizer, done)

    monkeypatch.setattr(Optimizer, "step", counted)
    return taken


def test_learning_resumes_to_the_very_same_weights_and_leaves_nothing(
    model, moles, checkpoints, steps, contents, tmp_path
):
    before, twin = contents(model.folder), Model(shutil.copytree(model.folder, tmp_path / "twin"), quiet=True)
    with pytest.raises(KeyboardInterrupt):
        model.learn(moles, name="mole", steps=4)
    (file,) = checkpoints()
    assert contents(model.folder) == before and file.parent.stat().st_mode & 0o077 == 0
    resumed = model.learn(moles, name="mole", steps=4)
    assert steps[3:] == [0.5, 0.75] and not checkpoints()
    assert resumed.weights == twin.learn(moles, name="mole", steps=4).weights


@pytest.mark.parametrize("change", ["seed", "mask", "damage"])
def test_another_job_or_a_damaged_checkpoint_starts_afresh(model, moles, checkpoints, steps, tmp_path, change):
    data = shutil.copytree(moles, tmp_path / "data")
    with pytest.raises(KeyboardInterrupt):
        model.learn(data, name="mole", steps=4)
    if change == "mask":
        os.utime(data / "masks" / "mole_300.png", (0, 0))
    if change == "damage":
        os.truncate(checkpoints()[0], 1000)
    model.learn(data, name="mole", steps=4, seed=int(change == "seed"))
    assert steps[3:] == FROM_THE_START and not checkpoints()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"augmentation.mirror": "false"}, [0.5, 0.75]), ({"mirror": True}, FROM_THE_START), ({}, FROM_THE_START)],
    ids=["the same", "another value", "none"],
)
def test_a_run_is_resumed_only_with_the_same_settings(model, moles, checkpoints, steps, settings, expected):
    with pytest.raises(KeyboardInterrupt):
        model.learn(moles, name="mole", steps=4, settings={"mirror": False})
    model.learn(moles, name="mole", steps=4, settings=settings)
    assert steps[3:] == expected and not checkpoints()


def test_adapting_resumes(model, new_hearts, checkpoints, steps):
    with pytest.raises(KeyboardInterrupt):
        model.adapt(from_expert="heart", target=new_hearts, name="there", steps=4)
    assert model.adapt(from_expert="heart", target=new_hearts, name="there", steps=4).training.steps == 4
    assert steps[3:] == [0.5, 0.75] and not checkpoints()


def test_training_is_not_lost_when_the_model_cannot_be_written(model, moles, checkpoints, steps, monkeypatch):
    def refuse(*_):
        raise ModelError("No space left")

    with monkeypatch.context() as patch, pytest.raises(ModelError):
        patch.setattr(Writer, "commit", refuse)
        model.learn(moles, name="mole", steps=2)
    assert model.learn(moles, name="mole", steps=2).training.steps == len(steps) == 2
