from dataclasses import replace

import numpy as np
import pytest
import torch
from variants import needs_gpu

from graftseg.config.augmentation import Augmentation
from graftseg.config.plan import Plan
from graftseg.config.preprocessing import Preprocessing, Window
from graftseg.config.recipe_files import load_recipe
from graftseg.datasets import Labels, Structure
from graftseg.scans import Scan
from graftseg.training.losses.segmentation import segmentation_loss
from graftseg.transforms.label_codes import EncodedLabels
from graftseg.transforms.randomness import RunGenerator
from graftseg.transforms.resampling import resample_and_augment
from graftseg.transforms.sampling import Sampler
from graftseg.transforms.slice_cache import SliceCache

STRUCTURES = [Structure(name, value, frozenset({value})) for value, name in ((1, "large"), (7, "tiny"))]
LINEAR = Window(low=0, high=1, centre=0, spread=1000)


def _batch(spacing_mm=(1, 1, 1), axis=0, ignored=False, annotated=(True, True), nesting=((1, 0), (0, 1))):
    """Sample crops of a scan whose intensity is its first structure's mask."""
    array = np.zeros((90, 70, 80), np.uint8)
    array[5:40, 10:30, 8:30], array[80:83, 60:63, 70:73] = 1, 7
    scan = Scan.from_array(array == 1, spacing_mm)
    values = Scan.from_array(array, spacing_mm).pixels[0].astype(np.uint8)
    labels = Labels(values * (not ignored or values == 1), values == 7 if ignored else None, annotated)
    preprocessing = Preprocessing(windows=(LINEAR,), slice_axis=axis, pixel_mm=1, context_mm=(-2, 0, 2))
    rotating = Augmentation(rotation_deg=180, zoom=0.2, mirror=True, intensity=0)
    plan = Plan(
        preprocessing=preprocessing, crop_px=32, batch=60, focus=0.8, augmentation=rotating, minutes=None, steps=1
    )
    rng = RunGenerator(0)
    with SliceCache(preprocessing, rng) as cache:
        cache.add(scan, EncodedLabels.of(labels, STRUCTURES))
        entry = cache.add(scan, EncodedLabels.of(labels, STRUCTURES))
        return Sampler(cache, [entry], np.array(nesting, bool), plan, rng, (), torch.device("cpu")).batch()


@pytest.mark.parametrize(("spacing_mm", "axis"), [((1, 1, 1), 0), ((2, 1, 3), 1), ((1, 2, 1), 2)])
def test_pixels_and_labels_stay_aligned_through_cache_and_augmentation(spacing_mm, axis):
    batch = _batch(spacing_mm, axis)
    assert batch.targets[:, 0].mean() > 0.1
    torch.testing.assert_close(batch.images[:, 1] * 1000, batch.targets[:, 0], atol=5e-3, rtol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("padding_mode", ["zeros", "border"])
@pytest.mark.parametrize("slab", [False, True])
def test_crops_made_all_at_once_are_those_made_one_by_one(device, padding_mode, slab):
    rng = RunGenerator(0)
    preprocessing = Preprocessing(windows=(LINEAR, LINEAR), slice_axis=0, pixel_mm=1, context_mm=(-1, 0, 1), slab=slab)
    strong = Augmentation(rotation_deg=180, zoom=0.3, mirror=True, intensity=1, warp_px=2)
    plan = Plan(
        preprocessing=preprocessing, crop_px=32, batch=12, focus=0.5, augmentation=strong, minutes=None, steps=1
    )
    with SliceCache(preprocessing, rng) as cache:
        entries = []
        for side, values in ((30, [0, 1, 7]), (70, [0, 7]), (44, [0])):
            labels = Labels(rng.choice(values, (5, side, side)).astype(np.uint8), None, (True, True))
            scan = Scan.from_array(rng.random((side, side, 5, 2)), (1, 1, 1))
            entries.append(cache.add(scan, EncodedLabels.of(labels, STRUCTURES)))
        sampler = Sampler(cache, entries, np.eye(2, dtype=bool), plan, rng, (), torch.device("cpu"))
        crops = [sampler._cut(*sampler._pick()) for _ in range(plan.batch)]
    crops = [replace(crop, intensity=replace(crop.intensity, noise=0)) for crop in crops]
    singly = zip(
        *(resample_and_augment([crop], plan, padding_mode, torch.device("cpu"), RunGenerator(0)) for crop in crops),
        strict=True,
    )
    for together, parts in zip(
        resample_and_augment(crops, plan, padding_mode, torch.device(device), RunGenerator(0)), singly, strict=True
    ):
        torch.testing.assert_close(together.cpu(), torch.cat(parts), atol=1e-3, rtol=0)


def test_a_tiny_structure_is_sampled_as_often_as_a_large_one():
    assert (_batch().targets.amax((2, 3)) > 0.5).sum(0).min() >= 15


def test_a_nested_structure_counts_as_its_parent_too():
    targets = _batch(nesting=((1, 0), (1, 1))).targets
    assert (targets[:, 0] >= targets[:, 1]).all() and targets[:, 1].any()


def test_unknown_labels_give_no_gradient():
    batch = _batch(annotated=(True, False))
    logits = torch.zeros_like(batch.targets, requires_grad=True)
    segmentation_loss(logits, batch.targets, batch.known, load_recipe("default").objective).backward()
    assert logits.grad[:, 0].all() and not logits.grad[:, 1].any()
