"""A model that a release stored opens in every later one. The fixtures are never made again.

They have small random backbones, and were trained on synthetic scans. `format-2` holds a lesion expert with an
auxiliary label and a region of interest, and two gated experts on a Swin. `format-3` holds an expert adapted without
its source, and one by the paper's cycle. `format-4` holds an imported expert with a zoomed-out coarse pass, whose
slices share the backbone.
"""

import shutil
from pathlib import Path

import pytest
import torch

from graftseg import Model
from graftseg.metrics import dice
from graftseg.outputs.manifest import Manifest
from graftseg.scans import read_scan


@pytest.mark.parametrize(
    "fixture", sorted((Path(__file__).parents[1] / "fixtures").glob("format-*")), ids=lambda p: p.name
)
def test_a_stored_model_routes_and_segments_as_it_did(fixture, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)  # the masks are too small to bear bf16's rounding
    outcomes = Model(fixture / "model", device="cpu", quiet=True).predict_files(fixture / "scans", tmp_path)
    for now, then in zip(outcomes, Manifest.read(fixture / "masks").cases, strict=True):
        assert (now.experts, now.labels, now.parents) == (then.experts, then.labels, then.parents)
        assert now.distances == pytest.approx(then.distances, abs=0.01)
        mask, expected = (read_scan(folder / then.output).pixels for folder in (tmp_path, fixture / "masks"))
        for value in then.labels:
            assert (expected == value).any() and dice(mask == value, expected == value) >= 99.5


def test_a_model_of_format_1_learns_on_and_keeps_its_masks(hearts, tmp_path):
    fixture = Path(__file__).parents[1] / "fixtures" / "format-1"
    model, scan = (
        Model(shutil.copytree(fixture / "model", tmp_path / "model"), quiet=True),
        fixture / "scans" / "heart.nii.gz",
    )
    before = model.predict(scan, expert="heart").mask
    model.learn(hearts, name="further", replaces="heart", steps=2)
    assert [expert["format"] for expert in model.info()["experts"]] == [1, 1, 1, 5]
    assert (Model(model.folder).predict(scan, expert="heart").mask == before).all()
