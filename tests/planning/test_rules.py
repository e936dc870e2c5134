import numpy as np
import pytest
import torch

from graftseg.config.budget import Budget
from graftseg.config.overrides import Overrides
from graftseg.config.recipe_files import load_recipe
from graftseg.datasets import Labels, Structure
from graftseg.planning.context import PlanningContext
from graftseg.planning.fingerprint import Fingerprint
from graftseg.planning.rules import make_plan
from graftseg.runtime.devices import Compute
from graftseg.scans import Scan
from graftseg.transforms.label_codes import EncodedLabels

CPU = Compute(torch.device("cpu"), torch.float32, 2)


def _context(budget):
    return PlanningContext(budget, CPU, load_recipe("default"), Overrides())


def _plan(discs, names, side=200, spacing_mm=None, level=100, minutes=5, wander=0.0, ramp=0.0, channel_names=()):
    """Return the plan for cases with a disc at each (x, radius), in shares of the side."""
    rng, fingerprints = np.random.default_rng(0), []
    structures = [Structure(name, value, frozenset({value})) for value, name in enumerate(names, 1)]
    y, x = np.indices((side, side)) / side
    for _ in range(12):
        shift = rng.uniform(-wander, wander)
        masks = [np.hypot(x - centre - shift, y - 0.5) < radius for centre, radius in discs]
        values = np.select(masks, range(1, len(discs) + 1)).astype(np.uint8)
        image = np.where(values, 60, level) + rng.normal(0, 10, x.shape) + ramp * y
        if spacing_mm:
            values, image = (np.stack([plane] * 4)[:, ::-1, ::-1] for plane in (values, image))
            scan, values = Scan.from_array(image.T, spacing_mm), values[:, ::-1, ::-1]
        else:
            scan, values = Scan.from_array(image), values[None]
        labels = EncodedLabels.of(Labels(values, None, (True,) * len(names)), structures)
        fingerprints.append(Fingerprint.of(None, scan, labels))
    return make_plan(fingerprints, names, channel_names, 1000, _context(Budget(minutes, None, 0)))


@pytest.mark.parametrize("name", ["left_atrium", "Kidney R", "lungLeft", "femur_l", "RightEye", "LEFT LUNG"])
def test_a_structure_named_for_a_side_is_never_mirrored(name):
    plan = _plan([(0.5, 0.2)], [name])
    assert not plan.augmentation.mirror and plan.inference.flips == ((),)
    assert plan.augmentation.rotation_deg < 45


def test_unnamed_structures_that_keep_their_sides_are_never_mirrored():
    assert not _plan([(0.3, 0.1)], ["a"]).augmentation.mirror
    assert not _plan([(0.45, 0.04), (0.55, 0.04)], ["a", "b"], wander=0.35).augmentation.mirror


def test_2d_images_are_rotated_freely_only_if_they_have_no_upright():
    skin, chest = (
        _plan([(0.5, 0.2)], ["lesion"], wander=0.1),
        _plan([(0.5, 0.2)], ["lesion"], wander=0.1, ramp=80),
    )
    assert skin.augmentation.mirror and skin.augmentation.rotation_deg == 180
    assert chest.augmentation.mirror and chest.augmentation.rotation_deg < 45


def test_data_that_is_seen_more_often_is_augmented_more():
    short, long = (_plan([(0.3, 0.1)], ["a"], minutes=minutes).augmentation for minutes in (1, 60))
    assert short.intensity < long.intensity and short.zoom < long.zoom and short.rotation_deg < long.rotation_deg < 45


def test_thin_structures_and_long_budgets_get_more_pixels():
    broad, thin = (_plan([(0.5, radius)], ["a"], side=800).preprocessing.side_px for radius in (0.3, 0.005))
    longer = _plan([(0.5, 0.005)], ["a"], side=800, minutes=60).preprocessing.side_px
    assert broad < thin < longer <= 800


def test_a_hairline_in_a_large_image_stays_two_pixels_thick():
    assert _plan([(0.5, 0.002)], ["a"], side=1500).preprocessing.side_px == pytest.approx(1000, rel=0.15)


def test_only_ct_gets_a_fixed_window_and_padding_stays_out_of_it():
    volume = {"discs": [(0.5, 0.2)], "names": ["a"], "side": 64, "spacing_mm": (1, 1, 2)}
    assert _plan(**volume).preprocessing.windows == (None,)
    assert _plan(**volume, channel_names=["CT"]).preprocessing.windows[0].centre == pytest.approx(60, abs=1)
    window = _plan(**volume, level=-3024).preprocessing.windows[0]
    assert (window.low, window.centre) == (-1024, pytest.approx(60, abs=1))


def test_context_slices_are_used_only_when_they_are_near():
    thin, thick = (_plan([(0.5, 0.2)], ["a"], 64, (1, 1, gap)).preprocessing for gap in (1, 10))
    assert len(thin.context_mm) == 7 and thick.context_mm == (0,)


def test_a_length_is_picked_only_when_none_is_given():
    assert _context(Budget(None, 7, 0)).budget_for(3, 9) == Budget(None, 7, 0)
    context = _context(Budget(None, None, 0))
    assert 2 <= context.budget_for(1, 9).minutes < context.budget_for(13, 9).minutes
