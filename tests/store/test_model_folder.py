"""No writer loses an expert, whatever has happened to the folder before or meanwhile."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from graftseg import GraftsegError, Model, ModelError
from graftseg.store.folder import Snapshot, open_for_reading
from graftseg.store.writing import writing

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def folder(tmp_path):
    """A model of 'heart', 'cavity' and 'mole', which share one backbone."""
    return shutil.copytree(FIXTURES / "format-1/model", tmp_path / "model")


def commit(writer, name):
    weights = writer.stage("experts", name, ".safetensors", name.encode())
    writer.commit(writer.model.experts[0].replace(name=name, family=name, weights=weights))


def add(folder, name):
    with writing(folder) as writer:
        commit(writer, name)


def whole_experts(folder):
    model = Snapshot.open(folder)
    assert all(model.read(file) for expert in model.experts for file in expert.files)
    return [expert.name for expert in model.experts]


@pytest.fixture
def newer(folder):
    """The `model.json` that also lists 'liver', with a backbone of its own, and 'late'. The older one is restored."""
    older = (folder / "model.json").read_bytes()
    with writing(folder) as writer:
        other = Snapshot.open(FIXTURES / "format-4/model")
        for file in other.expert("liver").files:
            shutil.copy(other.folder / file.path, folder / file.path)
        writer.commit(other.expert("liver"))
    add(folder, "late")
    newer = (folder / "model.json").read_bytes()
    (folder / "model.json").write_bytes(older)
    return newer


def test_an_open_snapshot_reads_its_files_after_forget_has_deleted_them(folder):
    unprotected = Snapshot.open(folder)
    before = {file: unprotected.read(file) for expert in unprotected.experts for file in expert.files}
    with open_for_reading(folder) as model:
        for name in ("mole", "cavity", "heart"):
            Model(folder).forget(name)
        assert not any((folder / file.path).exists() for file in before)
        assert {file: model.read(file) for file in before} == before
    with pytest.raises(ModelError, match="cannot be read"):
        unprotected.read(unprotected.experts[0].weights)


def test_a_command_that_fails_deletes_nothing(folder, newer, contents, tmp_path):
    (folder / "experts/half-0123456789ab.safetensors").write_bytes(b"half")
    (folder / ".partial").write_bytes(b"half")
    model, before = Model(folder, quiet=True), contents(folder)
    for command in (
        lambda: model.forget("typo"),
        lambda: model.forget("heart"),
        lambda: model.import_expert(tmp_path / "missing.graft"),
        lambda: model.learn(tmp_path / "missing", name="new", steps=1),
    ):
        with pytest.raises(GraftsegError):
            command()
        assert contents(folder) == before


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failed_commit_removes_only_the_files_that_it_added(folder, newer, contents, monkeypatch, error):
    before, replace = contents(folder), Path.replace

    def fail(path, target):
        if target.name == "model.json":
            raise error
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", fail)
    with pytest.raises((ModelError, KeyboardInterrupt)), writing(folder) as writer:
        writer.stage("experts", "new", ".safetensors", b"new")
        commit(writer, "late")
    assert contents(folder) == before


def test_an_interruption_just_after_the_commit_keeps_the_expert(folder, monkeypatch):
    replace = Path.replace

    def interrupt(path, target):
        replace(path, target)
        if target.name == "model.json":
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        add(folder, "new")
    assert whole_experts(folder)[-1] == "new"


def test_experts_that_are_not_listed_outlast_every_change(folder, newer):
    add(folder, "new")
    Model(folder).forget("new")
    (folder / "model.json").write_bytes(newer)
    assert whole_experts(folder) == ["heart", "cavity", "mole", "liver", "late"]


def test_forgetting_deletes_an_experts_files_but_none_that_an_unlisted_one_needs(folder, newer, tmp_path):
    listed = Snapshot.open(folder)
    for name in ("mole", "cavity", "heart"):
        assert Model(folder).forget(name).undeleted == ()
    files = {path.relative_to(folder).as_posix() for path in folder.glob("*/*")}
    heart = listed.expert("heart")
    assert {heart.backbone.weights.path, heart.acceptance.supports.path} < files  # 'late' uses them
    assert not files & {file.path for file in (*listed.manifest.experts, *(e.weights for e in listed.experts))}
    Model(FIXTURES / "format-3/model").export("mole", tmp_path / "mole.graft")
    assert Model(folder, quiet=True).import_expert(tmp_path / "mole.graft").added == ("mole",)
    assert files < {path.relative_to(folder).as_posix() for path in folder.glob("*/*")}


def test_forgetting_also_deletes_an_unlisted_record_of_the_same_expert(folder, contents):
    older, before = (folder / "model.json").read_bytes(), contents(folder / "experts")
    with writing(folder) as writer:
        weights = writer.stage("experts", "new", ".safetensors", b"new")
        writer.commit(writer.model.experts[0].replace(name="new", weights=weights, licence="MIT"))
    (folder / "model.json").write_bytes(older)
    add(folder, "new")
    Model(folder).forget("new")
    assert contents(folder / "experts") == before


@pytest.mark.parametrize(
    ("record", "is_kept"),
    [(None, False), ("{damaged", True), ('{"format": 99, "parts": ["experts/half-0123456789ab.safetensors"]}', True)],
)
def test_tensors_are_removed_only_if_no_record_can_name_them(folder, record, is_kept):
    (tensors := folder / "experts/half-0123456789ab.safetensors").write_bytes(b"half")
    (notes := folder / "experts/notes.txt").write_text("mine")
    if record:
        (folder / "experts/half-0123456789ab.json").write_text(record)
    add(folder, "new")
    assert notes.exists() and tensors.exists() == (folder / "experts/half-0123456789ab.json").exists() == is_kept


@pytest.mark.parametrize("successor", [None, "format-3/model", "format-3/scans"])
def test_a_model_that_was_moved_or_replaced_meanwhile_is_not_written_to(folder, successor, contents, tmp_path):
    with pytest.raises(ModelError, match=r"moved, replaced or changed|not a model"), writing(folder) as writer:
        folder.rename(tmp_path / "moved")
        if successor:
            shutil.copytree(FIXTURES / successor, folder)
        before = contents(tmp_path)
        commit(writer, "new")
    assert contents(tmp_path) == before


def test_a_model_that_is_moved_during_the_commit_loses_nothing(folder, tmp_path, monkeypatch):
    def move(_):
        monkeypatch.undo()
        folder.rename(tmp_path / "moved")
        shutil.copytree(FIXTURES / "format-3/model", folder)

    monkeypatch.setattr(os, "fsync", move)
    with pytest.raises(ModelError):
        add(folder, "new")
    assert whole_experts(tmp_path / "moved") == ["heart", "cavity", "mole"]
    assert whole_experts(folder) == whole_experts(FIXTURES / "format-3/model")


def test_a_second_writer_that_got_in_keeps_its_expert(folder):
    with pytest.raises(ModelError, match="moved, replaced or changed"), writing(folder) as writer:
        (folder / ".lock").unlink()
        add(folder, "second")
        commit(writer, "first")
    assert whole_experts(folder) == ["heart", "cavity", "mole", "second"]


def test_a_second_writer_that_got_in_keeps_its_lock(folder):
    first, second = writing(folder), writing(folder)
    early = first.__enter__()
    (folder / ".lock").unlink()
    with second as late:
        with pytest.raises(ModelError, match="another command"):
            commit(early, "first")
        first.__exit__(None, None, None)
        with pytest.raises(ModelError, match="another command"):
            add(folder, "third")
        commit(late, "second")
    assert whole_experts(folder)[3:] == ["second"]


def test_training_is_stored_if_only_the_lock_was_removed(folder):
    with writing(folder) as writer:
        (folder / ".lock").unlink()
        commit(writer, "new")
    assert whole_experts(folder)[-1] == "new" and not (folder / ".lock").exists()
