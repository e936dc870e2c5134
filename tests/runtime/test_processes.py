"""Two processes under `torchrun`, on gloo, against one."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from variants import derive, write_livers

from graftseg import Model
from graftseg.cli import main
from graftseg.outputs.batch import locked

FIXTURE = Path(__file__).parents[1] / "fixtures/format-4"
STEPS = 70

# One launch makes all the calls, since starting the processes takes longer than their work.
SCRIPT = f"""
import json, os, sys, warnings
if hasattr(os, "sched_setaffinity"):  # two processes on a test worker's one core would only wait for each other
    os.sched_setaffinity(0, range(os.cpu_count()))
from unittest import mock
import torch
import graftseg
from graftseg.cli import main
from graftseg.outputs import batch as predicting
from graftseg.training import supervised
from graftseg.transforms import sampling
from graftseg.config.recipe_files import load_recipe
from graftseg.training.losses.segmentation import segmentation_loss

seen, fit, batch = {{"crops": []}}, supervised.fit, sampling.Sampler.batch
def fit_and_note(*arguments):
    fitted = fit(*arguments)
    seen["weights"] = [tensor.sum().item() for tensor in fitted.weights.values()]
    return fitted
def sample_and_note(*arguments):
    sampled = batch(*arguments)
    seen["crops"].append(sampled.images.sum((1, 2, 3)).tolist())
    return sampled
supervised.fit, sampling.Sampler.batch = fit_and_note, sample_and_note
predicting._outcome = mock.Mock(wraps=predicting._outcome)

model = graftseg.Model("group", device="cpu", distributed=True)
try:
    model.learn("nowhere", name="none", steps=1)
except graftseg.DataError as error:
    seen["error"] = str(error)
torch.manual_seed(0)
logits, targets = torch.randn(2, 2, 1, 2, requires_grad=True), torch.tensor([1.0, 0, 0, 0, 0, 0, 0, 1]).view(2, 2, 1, 2)
for name, crops, processes in (("alone", [0, 1], 1), ("gradient", [int(os.environ["RANK"])], 2)):
    own = logits[crops]
    loss = segmentation_loss(own, targets[crops], torch.ones(1), load_recipe("default").objective, processes)
    seen[name] = torch.autograd.grad(loss / processes, own)[0].flatten().tolist()
seen["name"] = model.learn("livers", name="better", replaces="liver", steps={STEPS}, progress=lambda *_: None).name
seen["filters"] = str(warnings.filters)
seen["cases"] = [outcome.output for outcome in model.predict_files("inbox", "masks", expert="liver", preview=True)]
seen["written"] = predicting._outcome.call_count
seen["again"] = [outcome.output for outcome in model.predict_files("other", "shared", expert="liver")]
try:
    model.predict_files("inbox", "busy", expert="liver")
except graftseg.GraftsegError as error:
    seen["busy"] = str(error)
with open(os.environ["RANK"] + ".json", "w") as file:
    json.dump(seen, file)
sys.argv = ["graftseg", "predict", "group", "inbox", "--out", "more_masks", "--expert", "liver", "--device", "cpu"]
main()
"""


def test_two_processes_learn_and_predict_as_one_does(tmp_path, monkeypatch, contents):
    monkeypatch.chdir(tmp_path)
    both = write_livers(tmp_path / "both", 5, seed=0, side=32)
    derive(both, tmp_path / "livers", {"liver": 1}, lambda image, labels: (40 - image, labels > 0), ["CT"])
    shutil.copytree(both / "imagesTr", "inbox")
    alone = Model(shutil.copytree(FIXTURE / "model", "alone"), device="cpu", threads=1, quiet=True)
    distributed = Model(shutil.copytree(FIXTURE / "model", "group"), device="cpu", quiet=True)
    earlier = distributed.predict_files("inbox", "shared", expert="liver")
    shutil.copytree(write_livers(tmp_path / "others", 2, seed=0, side=36) / "imagesTr", "other")
    Path("script.py").write_text(SCRIPT)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    with locked(Path("busy")):
        launch += ["--nproc-per-node=2", "script.py"]
        printed = subprocess.run(launch, capture_output=True, text=True, timeout=300)
    assert printed.returncode == 0, printed.stderr
    first, second = (json.loads(Path(f"{rank}.json").read_text()) for rank in (0, 1))

    assert "nowhere" in first["error"] and second["error"] == first["error"]
    assert first["name"] == second["name"] == "better" and distributed.experts == ["liver", "better"]
    assert first["weights"] == second["weights"] and first["crops"][-1] != second["crops"][-1]
    assert "Grad strides" not in first["filters"] + second["filters"]
    single = alone.learn("livers", name="better", replaces="liver", steps=STEPS)
    assert single.licence == "CC0-1.0"  # it goes with the weights
    assert first["gradient"] + second["gradient"] == pytest.approx(first["alone"], abs=1e-6)
    assert len(first["crops"][-1] + second["crops"][-1]) == single.plan.batch
    before, one, two = (
        model.evaluate("livers", expert=expert).dice
        for model, expert in ((alone, "liver"), (alone, "better"), (distributed, "better"))
    )
    assert before < 50 < two and two == pytest.approx(one, abs=5)

    distributed.predict_files("inbox", "expected", expert="liver", preview=True)
    assert contents(Path("masks")) == contents(Path("expected")) and first["cases"] == second["cases"]
    assert (first["written"], second["written"]) == (3, 2) and printed.stdout.count("Wrote 5 of 5") == 1
    assert first["again"] == second["again"] == [f"other_{outcome.output}" for outcome in earlier[:2]]
    assert "another `predict`" in first["busy"] and second["busy"] == first["busy"]


def test_a_command_that_cannot_be_shared_says_so(monkeypatch, capsys):
    for name in ("TORCHELASTIC_RUN_ID", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "RANK", "LOCAL_RANK"):
        monkeypatch.setenv(name, "0" if "RANK" in name else "2")
    monkeypatch.setattr(sys, "argv", ["graftseg", "forget", "model", "liver"])
    with pytest.raises(SystemExit) as stopped:
        main()
    assert stopped.value.code == 2 and "without torchrun" in capsys.readouterr().err
