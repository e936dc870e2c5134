"""`export` and `report` replace only their own earlier output for the same expert or model."""

import os
import shutil
from pathlib import Path

import pytest

from graftseg import GraftsegError, Model

FIXTURES = Path(__file__).parents[1] / "fixtures"
FIRST, THIRD = (Model(FIXTURES / f"format-{number}/model", quiet=True) for number in (1, 3))


@pytest.mark.parametrize("form", ["graft", "onnx"])
def test_an_export_replaces_only_an_export_of_the_same_expert(form, onnx_file, tmp_path, contents):
    out = tmp_path / f"a.{form}"
    if form == "onnx":
        shutil.copytree(onnx_file(FIRST.folder, "mole").parent, tmp_path, dirs_exist_ok=True)
    else:
        FIRST.export("mole", out)
    before = contents(tmp_path)
    for model, expert in ((FIRST, "heart"), (THIRD, "mole")):
        with pytest.raises(GraftsegError, match=rf"a\.{form}: this file would be overwritten"):
            model.export(expert, out, format=form)
    assert contents(tmp_path) == before
    FIRST.export("mole", out, format=form, licence="MIT")
    assert contents(tmp_path) != before


def test_an_export_does_not_replace_that_of_an_expert_that_depends_on_it(tmp_path):
    FIRST.export("cavity", tmp_path / "a.graft")
    with pytest.raises(GraftsegError, match="would be overwritten"):
        FIRST.export("heart", tmp_path / "a.graft")


@pytest.mark.parametrize("content", [b"my notes", b'{"format": 1}', b"[1]", b"\x08\x08"])
@pytest.mark.parametrize(("form", "name"), [("graft", "a.graft"), ("onnx", "a.onnx"), ("onnx", "a.onnx.json")])
def test_an_export_leaves_any_other_file_alone(form, name, content, tmp_path, contents):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(GraftsegError, match=f"{name}: this file would be overwritten"):
        FIRST.export("mole", tmp_path / f"a.{form}", format=form)
    assert contents(tmp_path) == {Path(name): content}


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda path: path.symlink_to("missing")])
def test_what_is_no_regular_file_is_neither_read_nor_replaced(make, tmp_path):
    make(tmp_path / "a.onnx.json")
    with pytest.raises(GraftsegError, match="would be overwritten"):
        FIRST.export("mole", tmp_path / "a.onnx", format="onnx")
    assert list(tmp_path.iterdir()) == [tmp_path / "a.onnx.json"]


def test_an_empty_file_may_be_written_to(tmp_path):
    (tmp_path / "a.graft").touch()
    FIRST.export("mole", tmp_path / "a.graft")
    assert (tmp_path / "a.graft").stat().st_size


def test_a_report_replaces_only_a_report_on_the_same_model(tmp_path, contents):
    clinic, out = Model(shutil.copytree(FIRST.folder, tmp_path / "clinic")), tmp_path / "pages/report.html"
    clinic.report(out)
    (out.parent / "index.html").write_text("<title>My page</title>")
    before = contents(out.parent)
    for model, path in ((clinic, out.parent / "index.html"), (THIRD, out)):
        with pytest.raises(GraftsegError, match="no report on this model"):
            model.report(path)
    assert contents(out.parent) == before
    clinic.forget("mole")
    clinic.report(out)
    assert contents(out.parent) != before
