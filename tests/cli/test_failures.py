"""No command hangs, ends in a traceback or sends control characters, whatever it is given."""

import io
import os
import re
import shutil
import signal
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from outputs.test_formats import AFFINE, FIXTURE, VALUES
from scans.builders import save_itk, save_nifti

from graftseg import DataError, Model
from graftseg.cli import main, printing
from graftseg.inference.router import Router
from graftseg.outputs import batch
from graftseg.outputs.files import Outputs
from graftseg.runtime.errors import TRACEBACK
from graftseg.runtime.progress import Progress
from graftseg.runtime.terminal import escaping_output

MODEL = FIXTURE / "model"
HOSTILE = "a\x1b]0;x\x07\x9b2J\r\u202e\nforged"
CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]|\nforged")

posix = pytest.mark.skipif(os.name != "posix", reason="needs named pipes, and any character in a name")


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Gives the exit code and all that was printed, by C libraries too."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv(TRACEBACK, raising=False)
    for kind, values in (("images", VALUES), ("labels", (VALUES.mean() < VALUES).astype("u1"))):
        for name in "ab":
            save_nifti(Path("data", kind, f"{name}.nii"), values, AFFINE)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["graftseg", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, "".join(capfd.readouterr())

    return call


@pytest.mark.parametrize(
    ("fail", "words"),
    [
        (lambda: torch.empty(2**60, dtype=torch.uint8), "out of memory"),
        (lambda: bytearray(2**60), "out of memory"),
        (lambda: {}["key"], "unexpected KeyError"),
    ],
)
@pytest.mark.parametrize(
    "step", [(batch, "read_scan"), (Router, "route"), (batch, "measure_volumes"), (Outputs, "write")]
)
def test_anything_unforeseen_is_one_scans_error(run, monkeypatch, step, fail, words):
    calls = iter([lambda *_: fail(), getattr(*step)])
    monkeypatch.setattr(*step, lambda *given: next(calls)(*given))
    code, printed = run("predict", MODEL, "data/images", "--out", "out", "--preview")
    assert code == 1 and f"a.nii: error: {words}" in printed and "Traceback" not in printed
    assert sorted(path.name for path in Path("out").rglob("[ab].*")) == ["b.nii", "b.png"]


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("two\nlines")])
def test_anything_else_unforeseen_is_one_line_and_exit_code_3(run, monkeypatch, error):
    monkeypatch.setattr(Model, "info", mock.Mock(side_effect=error))
    code, printed = run("info", MODEL)
    assert code == 3 and printed.startswith("Error: ") and printed.count("\n") == 1
    monkeypatch.setenv(TRACEBACK, "1")
    code, printed = run("info", MODEL)
    assert code == 3 and "Traceback" in printed


@posix
@pytest.mark.parametrize(
    ("pipe", "command", "expected"),
    [
        *(
            (f"data/images/c{ending}", "predict model data/images --out out", 1)
            for ending in (".nii.gz", ".png", ".nrrd", ".mhd", ".dcm", ".mgz")
        ),
        ("data/images/c", "predict model data/images --out out", 0),
        ("c", "predict model c --out out", 1),
        ("out/manifest.json", "predict model data/images --out out", 2),
        ("out/a.nii", "predict model data/images --out out", 2),
        ("out/.manifest.journal", "predict model data/images --out out", 0),
        ("data/images/a.nii", "check data", 2),
        ("data/labels/a.nii", "check data", 2),
        ("data/dataset.json", "check data", 2),
        ("data/splits_final.json", "check data", 2),
        ("data/labels/a.nii", "learn model data --name new --steps 1", 2),
        ("data/images/a.nii", "evaluate model data --expert heart", 1),
        ("masks/a.nii", "evaluate masks data", 2),
        ("cases.csv", "check cases.csv", 2),
        ("cases.csv", "adapt model --from heart --target cases.csv --name new --steps 1", 2),
        ("mine.toml", "learn model data --name new --recipe mine.toml", 2),
        ("a.graft", "import model a.graft", 2),
        ("model/model.json", "info model", 2),
        ("model/experts/heart-76ac12f2c96c.json", "info model", 2),
    ],
)
def test_a_pipe_in_place_of_a_file_hangs_no_command(run, pipe, command, expected):
    shutil.copytree(MODEL, "model")
    Path(pipe).parent.mkdir(exist_ok=True)
    Path(pipe).unlink(missing_ok=True)
    os.mkfifo(pipe)
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail("it hangs"))
    signal.alarm(60)
    try:
        code, printed = run(*command.split())
    finally:
        signal.alarm(0)
    assert code == expected, printed


@posix
def test_a_link_to_a_device_is_that_scans_error(run):
    Path("data/images/c.nii").symlink_to(os.devnull)
    code, printed = run("predict", MODEL, "data/images", "--out", "out")
    assert code == 1 and "c.nii: error: cannot be read (not a regular file)" in printed


@posix
def test_control_characters_in_names_are_spelled_out(run):
    for kind in ("images", "labels"):
        Path("data", kind, "a.nii").rename(Path("data", kind, f"{HOSTILE}.nii"))
    Path("inbox").mkdir()
    for ending in (".nii", ".dcm", ".png"):
        Path("inbox", HOSTILE + ending).write_bytes(b"damaged")
    for ending in (".mha", ".nrrd"):
        content = save_itk(Path(f"a{ending}"), VALUES, AFFINE).read_bytes()
        Path("inbox", HOSTILE + ending).write_bytes(re.sub(rb"MET_SHORT|left-posterior", b"\x1b[2J", content))
    for command in (
        ("predict", MODEL, "inbox", "--out", HOSTILE),
        ("predict", MODEL, "data/images", "--out", "out", "--expert", HOSTILE),
        ("evaluate", "data/labels", "data", "--cases"),
        ("check", Path("data").absolute() / HOSTILE),
        ("report", MODEL, "--out", "\x1b[2J.html"),
        ("info", MODEL, "\x1b[2J"),
    ):
        printed = run(*command)[1]
        assert "\\x1b" in printed and not CONTROL.search(printed), command


def test_control_characters_are_spelled_out_in_python_too(capsys):
    Progress().say(HOSTILE)
    printing.table(["name"], [[HOSTILE]])
    assert not CONTROL.search("".join(capsys.readouterr()) + str(DataError([HOSTILE, "second"])))
    assert str(DataError(["Größe 日本", "second"])) == "Größe 日本\nsecond"


def test_a_progress_bar_moves_the_cursor_and_names_in_it_do_not(monkeypatch):
    terminal = io.StringIO()
    monkeypatch.setattr(terminal, "isatty", lambda: True)
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    with escaping_output(), Progress().task("\x1b[31;7m") as update:
        update(0.5, "\x1b[31;7m")
        print(warnings.formatwarning("\x1b[31;7m", UserWarning, "a.py", 1), file=sys.stderr)
    assert "\x1b[?25l" in terminal.getvalue() and not re.search("\x1b\\[(31;7|7;31)m", terminal.getvalue())
