"""A server shares one `Model` among its threads."""

import io
import os
import shutil
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from graftseg import CancelledError, Model
from graftseg.inference.router import Router
from graftseg.runtime.progress import Progress
from graftseg.training import checkpoint


def test_predictions_in_several_threads_equal_those_in_one(clinic, new_hearts, new_moles):
    scans = [*(new_hearts / "imagesTr").iterdir(), *(new_moles / "images").iterdir()]
    alone, shared = (Model(clinic.folder, threads=1, quiet=True) for _ in range(2))
    with ThreadPoolExecutor(6) as pool:
        masks = list(pool.map(lambda scan: shared.predict(scan).mask, scans))
    assert all(np.array_equal(mask, alone.predict(scan).mask) for scan, mask in zip(scans, masks, strict=True))


def test_a_run_repeats_exactly_while_another_thread_predicts_and_uses_the_global_generator(model, moles, heart_scan):
    quiet = Model(shutil.copytree(model.folder, model.folder.with_name("quiet")), quiet=True)
    expected, masks = model.predict(heart_scan).mask, []

    def disturb(stage, done, status):
        torch.manual_seed(len(masks))
        if stage.startswith("Learning"):
            masks.append(pool.submit(model.predict, heart_scan).result().mask)

    with ThreadPoolExecutor(1) as pool:
        disturbed = model.learn(moles, name="mole", steps=4, progress=disturb)
    assert disturbed.weights == quiet.learn(moles, name="mole", steps=4).weights
    assert len(masks) == 4 and all(np.array_equal(mask, expected) for mask in masks)


def test_calls_leave_the_process_as_it_was(model, moles, heart_scan):
    def state():
        return torch.get_rng_state().tolist(), torch.get_num_threads(), dict(os.environ), list(warnings.filters)

    model.predict(heart_scan)  # importing a library may add filters of its own
    before, busy = state(), Model(model.folder, threads=torch.get_num_threads() + 1, quiet=True)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: busy.predict(heart_scan), range(3)))
    busy.learn(moles, name="mole", steps=1)
    assert state() == before
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == before[1]


def test_a_prediction_ends_well_if_its_expert_is_forgotten_meanwhile(clinic, new_moles, tmp_path, monkeypatch):
    model, mole = (
        Model(shutil.copytree(clinic.folder, tmp_path / "model"), quiet=True),
        next((new_moles / "images").iterdir()),
    )
    expected, route = clinic.predict(mole).mask, Router.route

    def forget_first(router, scan):
        assert not model.forget("mole").undeleted
        return route(router, scan)

    with monkeypatch.context() as patch:
        patch.setattr(Router, "route", forget_first)
        assert np.array_equal(model.predict(mole).mask, expected)
    assert model.predict(mole).status == "unrecognized"
    assert not [file for file, _ in model._cache._entries if "mole" in file.path]


def test_a_cancelled_run_changes_nothing_and_goes_on_later(model, moles, contents, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(checkpoint, "EVERY_S", 0)
    before, cancel, seen = contents(model.folder), threading.Event(), []

    def watch(stage, done, status):
        seen.append((stage, done))
        if stage == "Learning mole" and done == 3 / 5:
            cancel.set()

    with pytest.raises(CancelledError):
        model.learn(moles, name="mole", steps=5, progress=watch, cancel=cancel)
    assert contents(model.folder) == before
    assert ("Reading", 1) in seen and seen[-3:] == [("Learning mole", step / 5) for step in (1, 2, 3)]
    seen.clear()
    assert model.learn(moles, name="mole", steps=5, progress=watch).training.steps == 5
    assert ("Learning mole", 1 / 5) not in seen


def test_overlapping_progress_bars_leave_the_streams_as_they_were(monkeypatch):
    terminal = io.StringIO()
    monkeypatch.setattr(terminal, "isatty", lambda: True)
    monkeypatch.setattr(sys, "stderr", terminal)
    before, first, second = (sys.stdout, sys.stderr), Progress().task("first"), Progress().task("second")
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert (sys.stdout, sys.stderr) == before
