"""A user's overrides come before the rules that depend on them, and none is ignored."""

import pytest
import torch

from graftseg import GraftsegError, Model
from graftseg.config.budget import Budget
from graftseg.config.overrides import Overrides
from graftseg.config.plan import Plan
from graftseg.config.prediction import Inference
from graftseg.config.preprocessing import Preprocessing
from graftseg.config.recipe_files import load_recipe
from graftseg.planning.adaptation import plan_from_expert
from graftseg.planning.context import PlanningContext
from graftseg.runtime.devices import Compute
from graftseg.runtime.processes import ProcessGroup

EARLIER = Plan(
    preprocessing=Preprocessing(windows=(None,), pixel_mm=2),
    inference=Inference(step_mm=3, flips=((), (-1,))),
    augmentation={"rotation_deg": 180, "zoom": 0.25, "mirror": True, "intensity": 1},
    crop_px=32,
    batch=6,
    focus=0.8,
    minutes=None,
    steps=1,
)


@pytest.fixture
def planned(tmp_path):
    return lambda data, **settings: Model(tmp_path / "model", quiet=True).plan(data, steps=1, settings=settings)


def _inherited(processes=1, **settings):
    compute = Compute(torch.device("cpu"), torch.float32, 2, ProcessGroup(size=processes))
    overrides = Overrides.for_training(settings, has_labelled=True, has_unlabelled=True)
    return plan_from_expert(EARLIER, PlanningContext(Budget(None, 1, 0), compute, load_recipe("default"), overrides))


def test_the_context_slices_follow_a_pixel_size_that_is_set(planned, hearts):
    fine, coarse = (planned(hearts, pixel_mm=pixel_mm) for pixel_mm in (1, 6))
    assert (len(fine["preprocessing.context_mm"]), fine["inference.step_mm"]) == (1, 1.5)
    assert (len(coarse["preprocessing.context_mm"]), coarse["inference.step_mm"]) == (7, 9)


def test_context_slices_may_all_lie_on_one_side(planned, hearts):
    plan = planned(hearts, context_mm=[-10, 0])
    assert plan["preprocessing.context_mm"] == [-10, 0] and plan["augmentation.warp_px"] > 0


def test_the_constants_of_the_rules_can_be_set(planned, moles):
    assert planned(moles, most_side_px=32)["preprocessing.side_px"] == 32


def test_an_inherited_plan_follows_the_overrides_too():
    plan = _inherited(pixel_mm=4, mirror=False)
    assert (plan.inference.step_mm, plan.inference.flips, plan.augmentation.rotation_deg) == (6, ((),), 25)


def test_a_batch_that_is_set_is_split_equally_among_the_processes():
    assert (_inherited(batch=5).batch, _inherited(processes=2, batch=5).batch) == (5, 6)


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        ("moles", {"slice_axis": 1}, "slice_axis: this key does not apply to 2D images"),
        ("hearts", {"synthetic": 0.5}, "synthetic: this key does not apply to volumes"),
        ("hearts", {"windows": [None, None]}, "one for each of the 1 channel"),
        ("hearts", {"crop_px": 16}, "Give 32 or more"),
        ("hearts", {"pixel_mm": 500}, "No plan can be made"),
        ("hearts", {"normalising_organ": "myocardium"}, "only by the one organ"),
        ("hearts", {"synthetic_lesions": ["myocardium"]}, "'myocardium' is not a lesion"),
    ],
)
def test_an_override_that_cannot_take_effect_is_refused(data, settings, message, planned, request):
    with pytest.raises(GraftsegError, match=message):
        planned(request.getfixturevalue(data), **settings)
