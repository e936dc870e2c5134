"""What the labels of organs and lesions decide: where prediction looks, and what is planted."""

import numpy as np
import pytest
import torch

from graftseg.config.plan import Plan
from graftseg.config.preprocessing import Preprocessing, Window
from graftseg.config.recipe_files import load_recipe
from graftseg.datasets import Labels, Structure
from graftseg.planning.lesions import find_lesions
from graftseg.planning.roi import plan_roi
from graftseg.planning.rules import with_anatomy
from graftseg.planning.shapes import Measured, annotated_shapes, is_single_component, keeps_together, measure
from graftseg.scans import Scan
from graftseg.transforms import augmentation
from graftseg.transforms.label_codes import EncodedLabels
from graftseg.transforms.slice_cache import SliceCache

NAMES = ("organ", "spot")
STRUCTURES = [Structure(name, value, frozenset({value})) for value, name in enumerate(NAMES, 1)]
VIEW = Preprocessing(
    windows=(Window(low=-9, high=9, centre=0, spread=100),), slice_axis=0, pixel_mm=1, context_mm=(-2, 0, 2)
)
SCATTERED = (1, 6, 2, 0, 7, 1, 5, 2, 8, 1)


def _cases(sides=SCATTERED, corner=(22, 12, 12), contrast=-3):
    """A cube of an organ, and a spot of each of these sides."""
    rng, entries, measured = np.random.default_rng(0), [], []
    with SliceCache(VIEW, rng) as cache:
        for side in sides:
            values = np.zeros((80, 96, 96), np.uint8)
            values[20:44, 10:40, 10:40] = 1
            values[tuple(slice(start, start + side) for start in corner)] = 2
            scan = Scan.from_array(values.T, (1, 1, 1))
            values = scan.pixels[0].astype(np.uint8)
            scan.pixels[0] = np.choose(values, [0, 4, 4 + contrast]) + rng.normal(0, 1, values.shape)
            encoded = EncodedLabels.of(Labels(values, None, (True, True)), STRUCTURES)
            entries.append(cache.add(scan, encoded))
            measured.append(Measured(scan.geometry, measure(encoded, (1, 1, 1)), encoded.annotated))
    return entries, measured


def test_lesions_in_an_organ_are_located_by_it():
    roi = plan_roi(_cases()[1], NAMES, {"spot": "organ"}, VIEW, 0, 32, False)
    assert (roi.frame, roi.follows) == (("organ",), True)


def test_lesions_outside_every_organ_have_the_whole_scan_searched():
    assert plan_roi(_cases(corner=(70, 12, 12))[1], NAMES, {}, VIEW, 0, 32, False) is None


@pytest.mark.parametrize(("corner", "expected"), [((22, 12, 12), True), ((43, 12, 12), True), ((70, 12, 12), False)])
def test_an_organ_is_cleaned_up_only_if_its_lesions_never_lie_apart_from_it(corner, expected):
    assert keeps_together(_cases(corner=corner)[1], 0, [1]) == expected


@pytest.mark.parametrize(("sides", "smoothing_mm"), [((9,) * 8, 1.6), ((2,) * 8, 0)])
def test_a_structure_of_few_slices_is_never_smoothed_away(sides, smoothing_mm):
    plan = Plan(preprocessing=VIEW, crop_px=32, batch=1, focus=1, augmentation=augmentation.NONE, minutes=None, steps=1)
    measured = _cases(sides)[1]
    assert (
        with_anatomy(plan, [], measured, NAMES, {}, [], load_recipe("default")).preprocessing.smoothing_mm
        == smoothing_mm
    )


def test_a_structure_is_not_absent_from_a_case_that_was_not_labelled_for_it():
    measured = _cases()[1]
    partial = [Measured(case.geometry, [None, case.shapes[1]], (False, True)) for case in measured]
    assert is_single_component(annotated_shapes(measured + partial, 0))


@pytest.mark.parametrize(
    ("changes", "parents"),
    [({"sides": (5,) * 10}, {"spot": "organ"}), ({"contrast": 0}, {"spot": "organ"}), ({}, {})],
    ids=["a part of the organ", "no contrast", "not nested"],
)
def test_only_a_visible_lesion_in_an_organ_is_planted(changes, parents):
    assert not find_lesions(*_cases(**changes), NAMES, parents)


@pytest.mark.parametrize("slab", [False, True])
def test_a_planted_lesion_has_the_real_contrast_and_stays_in_its_organ(slab):
    (lesion,) = find_lesions(*_cases(), NAMES, {"spot": "organ"})
    rng, contrasts = np.random.default_rng(0), []
    for _ in range(20):
        planes, labels = torch.zeros(3, 64, 64), torch.zeros(3, 3 if slab else 1, 64, 64)
        labels[0, :, 8:56, 8:40] = 1
        lesion.plant(planes, labels, VIEW.replace(slab=slab), rng)
        assert labels[1].any() and (labels[1] <= labels[0]).all() and not planes[:, labels[0, 0] == 0].any()
        contrasts += planes[1][labels[1, int(slab)] == 1].tolist()
    assert np.median(np.abs(contrasts)) * 100 == pytest.approx(3, rel=0.25)
    assert 0.5 < (np.array(contrasts) < 0).mean() < 1


def test_a_guide_overlaps_the_labels_and_leaves_the_unknown_unknown():
    values, ignored = np.array([[[0, 1, 2, 0, 2, 0]]], np.uint8), np.arange(6)[None, None] == 5
    encoded = EncodedLabels.of(Labels(values, ignored, (True, True)), STRUCTURES)
    guided = encoded.with_structure(np.array([[[0, 0, 0, 1, 1, 1]]], bool))
    assert guided.table[guided.codes.ravel()].T.tolist() == [[0, 1, 0, 0, 0, 0], [0, 0, 1, 0, 1, 0], [0, 0, 0, 1, 1, 0]]
    assert (guided.codes == len(guided.table) - 1).tolist() == ignored.tolist()
    assert (guided.annotated, encoded.with_structure(None).annotated) == ((True, True, True), (True, True, False))
