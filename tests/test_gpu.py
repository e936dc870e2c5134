"""What a GPU changes. Every test but that of the plan needs one."""

import pytest
import torch
from variants import needs_gpu

from graftseg import Model
from graftseg.config.budget import Budget
from graftseg.config.overrides import Overrides
from graftseg.config.recipe_files import load_recipe
from graftseg.datasets import open_dataset
from graftseg.metrics import dice
from graftseg.planning.context import PlanningContext
from graftseg.planning.fingerprint import Fingerprint
from graftseg.planning.rules import make_plan
from graftseg.runtime.devices import Compute
from graftseg.transforms.label_codes import EncodedLabels


def test_a_plan_fills_a_gpu_as_far_as_its_memory_allows(hearts, monkeypatch):
    dataset, fingerprints = open_dataset(hearts, {}, 1), []
    for case in dataset.cases:
        scan, labels = dataset.load(case)
        fingerprints.append(Fingerprint.of(case, scan, EncodedLabels.of(labels, dataset.structures)))

    def plan(device, gigabytes, recipe="default"):
        monkeypatch.setattr(Compute, "gpu_bytes", int(gigabytes * 1e9))
        compute = Compute(torch.device(device), torch.float32, 2)
        context = PlanningContext(Budget(3, None, 0), compute, load_recipe(recipe), Overrides())
        return make_plan(fingerprints, list("abc"), ["MRI"], 10, context, fills_gpu=True)

    assert plan("cpu", 0).batch < plan("cuda", 2).batch < plan("cuda", 80).batch
    assert len(plan("cuda", 80, "large").preprocessing.context_mm) > len(plan("cuda", 80).preprocessing.context_mm)


@needs_gpu
@pytest.mark.parametrize("recipe", ["default", "large"])
def test_what_a_gpu_learns_a_cpu_predicts_alike(recipe, hearts, new_hearts, heart_scan, tmp_path):
    gpu, cpu = (Model(tmp_path / "model", device=device, quiet=True) for device in ("cuda", "cpu"))
    gpu.learn(hearts, name="heart", steps=80, recipe=recipe)
    assert gpu.evaluate(new_hearts).dice > 80
    for quality in ("fast", "best"):
        ours, theirs = (model.predict(heart_scan, quality=quality, probabilities=True) for model in (gpu, cpu))
        assert dice(ours.mask > 0, theirs.mask > 0) >= 99
