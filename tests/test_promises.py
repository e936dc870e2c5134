"""The six promises of docs/method.md."""

import errno
import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file
from variants import derive

from graftseg import Model, ModelError
from graftseg.config.sources import ModelSource
from graftseg.demo.phantoms import heart
from graftseg.metrics import dice
from graftseg.networks.backbones.checkpoints import fetch
from graftseg.runtime.devices import Compute
from graftseg.runtime.errors import GraftsegError


def test_learning_leaves_earlier_masks_identical(heart_model, clinic, new_hearts):
    for scan in (new_hearts / "imagesTr").iterdir():
        before = heart_model.predict(scan).mask
        assert set(np.unique(before)) == {0, 1, 2, 3}
        assert np.array_equal(before, clinic.predict(scan).mask)
        assert np.array_equal(before, clinic.predict(scan, expert="heart").mask)


def test_an_expert_is_unchanged_by_those_that_stack_on_it_or_replace_it(model, hearts, heart_scan, tmp_path):
    before = model.predict(heart_scan, expert="heart").mask
    blood = derive(hearts, tmp_path / "blood", {"blood": 1}, lambda image, labels: (image, labels % 2))
    assert model.learn(blood, name="blood", steps=5).stacks_on == ("heart",)
    model.learn(hearts, name="heart2", steps=5, replaces="heart")
    assert not np.array_equal(before, model.predict(heart_scan, expert="heart2").mask)
    for reader in (model, Model(model.folder)):
        reader.predict(heart_scan, expert="blood")
        assert np.array_equal(before, reader.predict(heart_scan, expert="heart").mask)


def test_masks_agree_across_precisions_and_thread_counts(heart_model, new_hearts, monkeypatch):
    def masks(dtype, threads):
        monkeypatch.setattr(Compute, "choose", lambda *_: Compute(torch.device("cpu"), dtype, threads))
        model = Model(heart_model.folder)
        return np.stack([model.predict(scan).mask for scan in sorted((new_hearts / "imagesTr").iterdir())])

    exact, rounded = masks(torch.float32, 2), masks(torch.bfloat16, 1)
    assert np.mean([dice(exact == value, rounded == value) for value in (1, 2, 3)]) >= 99.5


def test_a_labelled_voxel_keeps_its_label_when_the_family_grows(model, hearts, heart_scan, tmp_path):
    def left_half(image, labels):
        half = np.zeros_like(labels)
        half[:34] = image[:34] > image.max() * 0.15
        return image, half

    before = model.predict(heart_scan).mask
    model.learn(derive(hearts, tmp_path / "half", {"half": 1}, left_half), name="half", steps=40)
    after = model.predict(heart_scan)
    assert after.labels == {1: "right_ventricle", 2: "myocardium", 3: "left_ventricle", 4: "half"}
    assert (model.predict(heart_scan, expert="half").mask[before > 0] == 4).any()
    assert np.array_equal(after.mask[before > 0], before[before > 0])
    assert (after.mask == 4).any()


def test_a_scan_unlike_any_learned_gets_no_mask(clinic, tmp_path):
    rng = np.random.default_rng(0)
    image, _ = heart(rng, 64, 3)
    Image.fromarray(np.indices((64, 64)).sum(0) // 6 % 2 == 0).save(tmp_path / "stripes.png")
    for result, nearest in (
        (clinic.predict(tmp_path / "stripes.png"), "mole"),
        (clinic.predict(rng.random((64, 64, 3)), (3.75, 3.75, 10)), "heart"),
        (clinic.predict(image, (0.1, 0.1, 0.3)), "heart"),
    ):
        assert (result.status, result.mask) == ("unrecognized", None)
        assert f"nearest family is '{nearest}'" in result.message
        assert f"--expert {nearest}" in result.message
    assert clinic.predict(image, (3.75, 3.75, 10)).status == "ok"


def test_a_model_holds_no_pixels_or_file_names(clinic, hearts, moles):
    files = [path for path in clinic.folder.rglob("*") if path.is_file()]
    names = [p.name.split(".")[0].removesuffix("_0000") for d in (hearts, moles) for p in d.glob("*/*")]
    for path in files:
        content = path.read_bytes()
        assert not [text for text in (*names, str(hearts.parent)) if text.encode() in content]
    for expert in clinic.info()["experts"]:
        weights = load_file(clinic.folder / expert["weights"]["path"])
        assert (
            sum(w.size for name, w in weights.items() if ".norm.running" not in name and w.ndim)
            == (expert["training"]["parameters"])
        )
        supports = load_file(clinic.folder / expert["acceptance"]["supports"]["path"])
        assert {array.shape[1:] for array in supports.values()} <= {(384,), (768,), ()}
        (prototypes,) = load_file(clinic.folder / expert["prototypes"]["path"]).values()
        assert prototypes.shape == (len(expert["structures"]) + 1, 16, 32) and prototypes.any(2).all()


def test_a_moved_model_predicts_and_learns_with_no_network_cache_or_old_data(model, moles, heart_scan, tmp_path):
    expected = model.predict(heart_scan).mask
    moved = shutil.move(model.folder, tmp_path / "elsewhere")
    script = f"""
import os, sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and os._exit(3))
import graftseg, numpy
model = graftseg.Model({str(moved)!r})
model.learn({str(moles)!r}, name="mole", steps=1)
numpy.save({str(tmp_path / "mask.npy")!r}, model.predict({str(heart_scan)!r}).mask)
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"HF_HOME": str(tmp_path / "hub")})
    assert np.array_equal(np.load(tmp_path / "mask.npy"), expected)


def test_a_backbone_is_fetched_once_and_without_telemetry(heart_model, moles, tmp_path, monkeypatch):
    attempts = []
    monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY", raising=False)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: attempts.append(address))
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: attempts.append(address))
    Model(tmp_path / "second", quiet=True).learn(moles, name="mole", steps=1)
    assert not attempts

    downloads, failed = [], subprocess.CompletedProcess([], 1, b"", b"httpx2.ConnectError: no route")
    monkeypatch.setattr(subprocess, "run", lambda _, env, **__: downloads.append(env) or failed)
    with pytest.raises(GraftsegError, match=r"could not download .*ConnectError"):
        fetch(ModelSource(name="nobody/nothing", revision="0" * 40))
    assert [env["HF_HUB_DISABLE_TELEMETRY"] for env in downloads] == ["1"]
    assert "HF_HUB_DISABLE_TELEMETRY" not in os.environ


def test_a_model_holds_only_safetensors_and_versioned_json(clinic):
    files = [path for path in clinic.folder.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".safetensors"}
    assert {json.loads(path.read_text())["format"] for path in files if path.suffix == ".json"} == {5}
    umask = os.umask(0)
    os.umask(umask)
    assert {path.stat().st_mode & 0o777 for path in files} == {0o666 & ~umask}


_ADD_COPY = """
import os, sys
from pathlib import Path
from graftseg.store.writing import writing

fatal, calls = int(sys.argv[2]), 0
def fsync(_):
    global calls
    if (calls := calls + 1) == fatal:
        os.kill(os.getpid(), 9)
os.fsync = fsync
with writing(Path(sys.argv[1])) as writer:
    first = writer.model.experts[0]
    weights = writer.stage("experts", "copy", ".safetensors", writer.model.read(first.weights))
    writer.commit(first.model_copy(update={"name": "copy", "weights": weights}))
"""


def test_a_kill_at_any_point_of_writing_leaves_the_old_model_or_the_new(model, heart_scan, tmp_path):
    expected, seen = model.predict(heart_scan).mask, []
    for fatal in range(1, 7):
        copy = Model(shutil.copytree(model.folder, tmp_path / str(fatal)))
        run = subprocess.run([sys.executable, "-c", _ADD_COPY, copy.folder, str(fatal)])
        assert run.returncode == -signal.SIGKILL
        seen.append(copy.experts)
        assert np.array_equal(copy.predict(heart_scan, expert=copy.experts[-1]).mask, expected)
    assert seen == [["heart"]] * 5 + [["heart", "copy"]]


@pytest.mark.parametrize("room_for", range(4))
def test_a_full_disk_leaves_the_model_as_it_was(model, moles, contents, monkeypatch, room_for):
    before, calls = contents(model.folder), iter(range(100))

    def fsync(_):
        if next(calls) >= 2 * room_for:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(ModelError, match="No space left"):
        model.learn(moles, name="mole", steps=1)
    assert contents(model.folder) == before
