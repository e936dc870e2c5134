"""Experts that share one pass through the language-guided gate."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from variants import derive

from graftseg import GraftsegError, Model
from graftseg.networks.backbones.vit import VisionTransformer
from graftseg.report import writing

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
GATED = BENCHMARKS / "default-minilm-gate.toml"
NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(scope="module")
def parts(tmp_path_factory, hearts):
    folder = tmp_path_factory.mktemp("parts")
    return (
        derive(hearts, folder / "left", {"myocardium": 1, "left_ventricle": 2}, lambda i, v: (i, v.clip(1) - 1)),
        derive(hearts, folder / "right", {"right_ventricle": 1}, lambda i, v: (i, v == 1)),
    )


@pytest.fixture(scope="module")
def gated(tmp_path_factory, parts, heart_scan):
    """The model after both steps, and the first step's mask."""
    model = Model(tmp_path_factory.mktemp("gated") / "model", quiet=True)
    model.learn(parts[0], name="left", steps=60, recipe=GATED)
    before = model.predict(heart_scan).mask
    model.learn(parts[1], name="right", steps=40, recipe=GATED)
    return model, before


def test_old_and_new_structures_come_from_one_pass(gated, new_hearts, heart_scan):
    model, passes = gated[0], []
    assert min(structure.dice for structure in model.evaluate(new_hearts).structures) > 70

    def count(module, arguments, _):
        if isinstance(module, VisionTransformer) and len(arguments) > 3:  # the router gives no gate
            passes.append(len(arguments[0]))

    with torch.nn.modules.module.register_module_forward_hook(count):
        result = model.predict(heart_scan)
    assert (result.experts, passes) == (("left", "right"), [3])
    assert result.labels == {1: "myocardium", 2: "left_ventricle", 3: "right_ventricle"}


def test_a_gated_expert_by_name_gives_the_voxels_that_it_gave(gated, heart_scan):
    model, before = gated
    assert np.array_equal(Model(model.folder).predict(heart_scan, expert="left").mask, before)
    assert model.predict(heart_scan, structures=["myocardium"]).experts == ("left",)


def test_the_report_has_signs_for_experts_that_share_a_pass(gated, heart_scan, tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(writing, "render", lambda _, findings: seen.append(findings) or "")
    gated[0].report(tmp_path / "report.html", heart_scan)
    estimates = seen[-1].sets[0].cases[0].estimates
    assert len(estimates) == 3 and min(each.agreement for each in estimates.values()) > 0.6


def test_gated_and_plain_experts_never_build_on_each_other(gated, hearts, heart_scan, tmp_path):
    model = Model(shutil.copytree(gated[0].folder, tmp_path / "model"), quiet=True)
    data = derive(hearts, tmp_path / "data", {"corner": 1}, lambda i, v: (i, np.indices(v.shape)[:2].max(0) < 9))
    assert model.learn(data, name="corner", steps=1).stacks_on == ()
    data = derive(hearts, tmp_path / "more", {"edge": 1}, lambda i, v: (i, np.indices(v.shape)[0] > 59))
    assert model.learn(data, name="edge", steps=1, recipe=GATED).stacks_on == ("left", "right")
    assert model.predict(heart_scan).experts == ("left", "right", "corner", "edge")


def test_a_gated_expert_can_be_trained_further(gated, parts, heart_scan, tmp_path):
    model = Model(shutil.copytree(gated[0].folder, tmp_path / "model"), quiet=True)
    assert model.learn(parts[1], name="right2", replaces="right", steps=2).stacks_on == ("left",)
    assert model.predict(heart_scan).experts == ("left", "right2")


@pytest.fixture
def small_swin(tmp_path):
    """swin-moe on a small random Swin, at rates that suit a few steps."""
    torch.manual_seed(0)
    config = transformers.SwinConfig(embed_dim=8, depths=[2, 1, 1, 1], num_heads=[1, 2, 4, 8])
    transformers.SwinModel(config).save_pretrained(tmp_path / "swin")
    changes = '[backbone]\nname = "swin"\n[decoder]\nwidths = [8, 8, 8, 8]\n[schedule]\nlearning_rate = 2e-2\n'
    (tmp_path / "small.toml").write_text((BENCHMARKS / "swin-moe-minilm-gate.toml").read_text() + changes)
    return tmp_path / "small.toml"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])
def test_swin_moe_learns_two_steps_in_3d(device, small_swin, parts, new_hearts, tmp_path):
    model = Model(tmp_path / "model", device=device, quiet=True)
    model.learn(parts[0], name="left", steps=70, recipe=small_swin)
    second = model.learn(parts[1], name="right", steps=50, recipe=small_swin)
    assert second.plan.preprocessing.slab and second.stacks_on == ("left",)
    assert min(structure.dice for structure in Model(model.folder, device="cpu").evaluate(new_hearts).structures) > 60


def test_swin_moe_refuses_what_it_cannot_do(small_swin, moles, hearts, tmp_path):
    model = Model(tmp_path / "model", quiet=True)
    with pytest.raises(GraftsegError, match="is for volumes"):
        model.learn(moles, name="mole", steps=1, recipe=small_swin)
    for text in ('[backbone]\nname = "swin"', '[decoder]\nkind = "unetr"'):
        (tmp_path / "odd.toml").write_text(text)
        with pytest.raises(GraftsegError, match="'unetr' needs a Swin"):
            model.learn(hearts, name="heart", steps=1, recipe=tmp_path / "odd.toml")
    assert not model.folder.exists()
