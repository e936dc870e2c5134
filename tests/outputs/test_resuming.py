"""`predict` skips what an earlier run finished, however that run ended."""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from forms import FORMS
from outputs.test_formats import AFFINE, FIXTURE, VALUES

from graftseg import DataError, GraftsegError, Model
from graftseg.inference.predictor import Predictor
from graftseg.outputs.files import Outputs
from graftseg.outputs.manifest import JOURNAL
from graftseg.outputs.state import BatchState
from graftseg.scans import read_scan, write_labels


@pytest.fixture
def inbox(tmp_path):
    FORMS["NRRD, detached"](VALUES, AFFINE, tmp_path / "in")
    FORMS["DICOM"](VALUES, AFFINE, tmp_path / "in" / "b")
    FORMS["NIfTI, scl_slope"](VALUES, AFFINE, tmp_path / "in").rename(tmp_path / "in" / "c.nii")
    return tmp_path / "in"


@pytest.fixture
def run(inbox, tmp_path, monkeypatch):
    """Predicts, and gives the first letter of each scan that was segmented. `stop` is Ctrl-C at that scan."""
    predict = Predictor.predict

    def run(model=FIXTURE / "model", stop=None, **options):
        done = []

        def counted(self, scan):
            done.append(scan.files[0].relative_to(inbox).parts[0][0])
            if done[-1] == stop:
                raise KeyboardInterrupt
            return predict(self, scan)

        monkeypatch.setattr(Predictor, "predict", counted)
        outcomes = Model(model, threads=1, quiet=True).predict_files(inbox, tmp_path / "out", **options)
        assert [outcome.status for outcome in outcomes] == ["ok"] * 3
        return "".join(done)

    return run


def test_after_ctrl_c_the_rest_is_done_and_the_folder_is_as_after_one_run(run, tmp_path, contents):
    assert run() == "abc"
    whole = contents(tmp_path / "out")
    shutil.rmtree(tmp_path / "out")
    with pytest.raises(KeyboardInterrupt):
        run(stop="b")
    assert (run(), run()) == ("bc", "") and contents(tmp_path / "out") == whole


@pytest.mark.parametrize("form", [None, "masks"])
def test_after_a_kill_while_writing_only_that_scan_and_the_rest_are_done(run, tmp_path, monkeypatch, form):
    write, out = Outputs.write, tmp_path / "out"

    def killed(self, result, item, extras):
        masks = write(self, result, item, extras)
        if item.name == "b":
            (out / ".0123.partial").write_bytes(b"half")
            with (out / JOURNAL).open("a") as journal:
                journal.write('{"name": "b.nii.gz", "outc')
            raise SystemExit
        return masks

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Outputs, "write", killed)
        patch.setattr(BatchState, "close", lambda _: None)  # a kill runs no `finally`
        run(format=form)
    assert run(format=form) == "bc" and not list(out.glob(".*"))
    assert (out / "volumes.csv").read_text().count('"cavity"') == 3


def test_a_changed_input_or_a_removed_mask_is_done_again(run, inbox, tmp_path):
    def change(path: Path):
        before, content = path.stat(), path.read_bytes()
        path.write_bytes(content[:-2] + bytes([content[-2] ^ 1]) + content[-1:])
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    run()
    change(inbox / "a.raw")
    (inbox / "c.nii").touch()
    assert run() == "a"
    change(inbox / "b" / "IM1")
    (tmp_path / "out" / "c.nii").unlink()
    assert run() == "bc"


def test_other_options_or_another_model_do_all_again(run, tmp_path):
    run()
    assert run(shutil.copytree(FIXTURE / "model", tmp_path / "moved")) == ""
    assert run(structures=["heart"]) == run(expert="heart") == "abc"
    assert run(FIXTURE.with_name("format-2") / "model", expert="left") == "abc"


@pytest.mark.parametrize(("name", "done"), [("a.nrrd", "bc"), ("b.nii.gz", "c"), ("c.nii", "b")])
def test_a_mask_that_was_corrected_after_an_interruption_is_kept(run, tmp_path, name, done):
    run()
    with pytest.raises(KeyboardInterrupt):
        run(structures=["heart"], stop="b")
    mask = read_scan(path := tmp_path / "out" / name)
    write_labels(mask.pixels[0] == 0, replace(mask, files=()), path)
    corrected = path.read_bytes()
    assert run(structures=["heart"]) == done and path.read_bytes() == corrected


def test_a_table_that_was_corrected_after_an_interruption_is_not_overwritten(run, tmp_path):
    run()
    with pytest.raises(KeyboardInterrupt):
        run(structures=["heart"], stop="b")
    (tmp_path / "out" / "volumes.csv").write_bytes(b"corrected")
    with pytest.raises(GraftsegError, match="not as an earlier `predict` left it"):
        run(structures=["heart"])
    assert (tmp_path / "out" / "volumes.csv").read_bytes() == b"corrected"


def test_an_interruption_while_writing_leaves_no_mask_that_is_off_the_record(run, tmp_path, monkeypatch):
    run()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Outputs, "write", mock.Mock(side_effect=KeyboardInterrupt))
        run(structures=["heart"])
    assert not (tmp_path / "out" / "a.nrrd").exists() and run(structures=["heart"]) == "abc"


@pytest.mark.parametrize("is_second_run", [False, True])
def test_a_mask_that_is_corrected_while_predict_runs_is_kept(inbox, tmp_path, monkeypatch, is_second_run):
    model, out, predict = Model(FIXTURE / "model", threads=1, quiet=True), tmp_path / "out", Predictor.predict
    if is_second_run:
        model.predict_files(inbox, out)

    def meanwhile(self, scan):
        (out / "c.nii").write_bytes(b"corrected")
        return predict(self, scan)

    monkeypatch.setattr(Predictor, "predict", meanwhile)
    outcomes = model.predict_files(inbox, out, structures=["heart"])
    assert [outcome.status for outcome in outcomes] == ["ok", "ok", "error"]
    assert (out / "c.nii").read_bytes() == b"corrected"


def test_a_table_that_was_locked_and_then_saved_by_a_spreadsheet_is_kept(run, tmp_path, monkeypatch):
    def locked(_, path):
        raise DataError(f"{path}: cannot be written (Permission denied).")

    run()
    with monkeypatch.context() as patch, pytest.raises(GraftsegError, match="close it"):
        patch.setattr("graftseg.outputs.state.write_atomically", locked)
        run()
    (tmp_path / "out" / "volumes.csv").write_bytes(b"annotated")
    with pytest.raises(GraftsegError, match="not as an earlier `predict` left it"):
        run()
