"""What a GPU changes. All but the plan needs a card."""

import pytest
import torch
from variants import needs_gpu

from graftseg import Model
from graftseg.config.budget import Budget
from graftseg.config.recipe_files import load_recipe
from graftseg.metrics import dice
from graftseg.planning.rules import make_plan
from graftseg.runtime.devices import Compute


def test_a_plan_fills_a_card_as_far_as_its_memory_allows(hearts, monkeypatch):
    budget = Budget(3, None, 0)
    prints = list(first_look(Reader.open(hearts, {}, 1), budget).values())

    def plan(device, gigabytes, recipe="default"):
        monkeypatch.setattr(Compute, "card_bytes", int(gigabytes * 1e9))
        compute = Compute(torch.device(device), torch.float32, 2)
        return make_plan(prints, list("abc"), ["MRI"], 10, budget, compute, load_recipe(recipe), fills_card=True)

    assert plan("cpu", 0).batch < plan("cuda", 2).batch < plan("cuda", 80).batch
    assert len(plan("cuda", 80, "large").preprocessing.context_mm) > len(plan("cuda", 80).preprocessing.context_mm)


@needs_gpu
@pytest.mark.parametrize("recipe", ["default", "large"])
def test_what_a_card_learns_a_processor_predicts_alike(recipe, hearts, new_hearts, heart_scan, tmp_path):
    card, processor = (Model(tmp_path / "model", device=device, quiet=True) for device in ("cuda", "cpu"))
    card.learn(hearts, name="heart", steps=80, recipe=recipe)
    assert card.evaluate(new_hearts).dice > 80
    for quality in ("fast", "best"):
        ours, theirs = (model.predict(heart_scan, quality=quality, probabilities=True) for model in (card, processor))
        assert dice(ours.mask > 0, theirs.mask > 0) >= 99
