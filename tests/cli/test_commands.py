import csv
import json
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest

from graftseg.cli import main
from graftseg.demo import run_demo
from graftseg.runtime import progress


@pytest.fixture
def run(monkeypatch, capsys):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["graftseg", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return call


def test_learn_then_info(run, moles, tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "_LINE_EVERY_S", 0)
    code, out, err = run("learn", tmp_path / "m", moles, "--name", "skin", "--steps", 2, "--label", "1=[b]mole")
    assert code == 0
    assert "'skin' starts its own family" in err and "left" in err and "validation Dice" in err and "\x1b" not in err
    assert "[b]mole" in out and "[b]mole" in run("info", tmp_path / "m")[1]
    summary = json.loads(run("info", tmp_path / "m", "--json")[1])
    family = {"name": "skin", "experts": ["skin"], "labels": {"1": "[b]mole"}, "parents": {}, "hosts": {}}
    assert summary["families"] == [family]
    assert summary["experts"][0]["plan"]["steps"] == 2
    assert summary["experts"][0]["bytes"] < 5e6


def test_predict_exits_1_when_some_scans_were_not_done(run, heart_model, heart_scan, new_moles, tmp_path):
    assert run("predict", heart_model.folder, heart_scan, "--out", tmp_path)[0] == 0
    code, out, err = run("predict", heart_model.folder, heart_scan, new_moles / "images", "--out", tmp_path)
    assert (code, err.count("unrecognized")) == (1, 3)
    assert "Wrote 1 of 4 masks" in out


def test_evaluate_gives_the_same_figures_as_table_json_and_csv(run, clinic, new_hearts):
    report = json.loads(run("evaluate", clinic.folder, new_hearts, "--json")[1])
    rows = list(csv.DictReader(run("evaluate", clinic.folder, new_hearts, "--csv")[1].splitlines()))
    assert [float(row["dice"]) for row in rows] == pytest.approx([case["dice"] for case in report["cases"]], abs=0.01)
    code, table, _ = run("evaluate", clinic.folder, new_hearts, "--cases")
    assert code == 0 and len(rows) == table.count("heart_20") == 9
    assert table.splitlines()[-1].split()[:3] == ["mean", f"{report['dice']:.2f}", f"{report['hd95']:.2f}"]
    assert json.loads(run("evaluate", new_hearts / "labelsTr", new_hearts, "--json")[1])["dice"] == 100


def test_check_prints_what_it_found_and_every_problem(run, hearts, tmp_path):
    code, out, _ = run("check", hearts)
    assert code == 0 and "10 volumes" in out and "64 x 64 x 3" in out and "myocardium" in out
    data = shutil.copytree(hearts, tmp_path / "data")
    (data / "labelsTr" / "heart_101.nii.gz").unlink()
    (data / "imagesTr" / "heart_102_0000.nii.gz").write_bytes(b"")
    code, out, err = run("check", data)
    assert code == 2 and "heart_101" in err and "heart_102" in err


@pytest.mark.parametrize(
    "arguments",
    [
        "info {missing}",
        "check {missing}",
        "evaluate {missing} {data}",
        "evaluate {model}/experts {data}",
        "evaluate {model} {data} --json --csv",
        "predict {missing} {data} --out {out}",
        "predict {model} {missing} --out {out}",
        "predict {model} {data} --out {data}/dataset.json",
        "predict {model} {data} --out {out} --device tpu",
        "predict {model} {data} --out {out} --threads 0",
        "predict {model} {data} --out {out} --expert lung",
        "learn {out} {missing} --name a",
        "learn {out} {data} --name a --label lesion",
        "learn {out} {data}",
        "adapt {out} --target {data} --name a",
        "adapt {out} --from heart --target {data} --name a",
        "adapt {out} --source {data} --target {missing} --name a",
        "demo --out {data}",
    ],
)
def test_bad_usage_exits_2_with_a_message_and_writes_nothing(run, arguments, heart_model, hearts, tmp_path):
    places = {
        "missing": tmp_path / "nowhere",
        "out": tmp_path / "out",
        "data": hearts,
        "model": heart_model.folder,
    }
    code, _, err = run(*(word.format(**places) for word in arguments.split()))
    assert code == 2 and err.strip()
    assert not list(tmp_path.iterdir())


def test_help_and_info_import_nothing_heavy(heart_model):
    for arguments in (["--help"], ["info", heart_model.folder]):
        command = [sys.executable, "-X", "importtime", "-m", "graftseg", *arguments]
        imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        imported = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
        assert "typer" in imported and not imported & {"torch", "numpy"}


def test_the_demo_routes_every_scan_and_forgets_nothing(capsys):
    assert run_demo(None, None, None, steps=45)
    assert "before the moles: 4 of 4" in capsys.readouterr().out


def test_the_release_is_shown(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["graftseg", "--version"])
    with pytest.raises(SystemExit) as stopped:
        main()
    assert stopped.value.code == 0 and capsys.readouterr().out == f"graftseg {version('graftseg')}\n"
