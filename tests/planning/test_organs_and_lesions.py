"""What the labels of organs and lesions decide: the region of interest, the clean-up and lesion synthesis."""

import pytest
from transforms.organs import NAMES, PLAN, organ_cases

from graftseg.config.overrides import Overrides
from graftseg.config.planning import PlanningSettings
from graftseg.config.recipe_files import load_recipe
from graftseg.planning.lesions import find_lesions
from graftseg.planning.roi import plan_roi
from graftseg.planning.rules import with_anatomy
from graftseg.planning.shapes import Measured, annotated_shapes, is_single_component, keeps_together

SETTINGS = PlanningSettings()


def test_lesions_in_an_organ_get_its_region_of_interest():
    roi = plan_roi(organ_cases()[1], NAMES, {"spot": "organ"}, PLAN, 0, False, SETTINGS)
    assert (roi.frame, roi.follows) == (("organ",), True)


def test_lesions_outside_every_organ_have_the_whole_scan_searched():
    assert plan_roi(organ_cases(corner=(70, 12, 12))[1], NAMES, {}, PLAN, 0, False, SETTINGS) is None


@pytest.mark.parametrize(("corner", "expected"), [((22, 12, 12), True), ((43, 12, 12), True), ((70, 12, 12), False)])
def test_an_organ_is_cleaned_up_only_if_its_lesions_never_lie_apart_from_it(corner, expected):
    assert keeps_together(organ_cases(corner=corner)[1], 0, [1], SETTINGS) == expected


@pytest.mark.parametrize(("sides", "smoothing_mm"), [((9,) * 8, 1.6), ((2,) * 8, 0)])
def test_a_structure_of_few_slices_is_never_smoothed_away(sides, smoothing_mm):
    plan = with_anatomy(PLAN, [], organ_cases(sides)[1], NAMES, {}, [], load_recipe("default"), Overrides())
    assert plan.inference.smoothing_mm == smoothing_mm


def test_a_structure_is_not_absent_from_a_case_that_was_not_labelled_for_it():
    measured = organ_cases()[1]
    partial = [Measured(case.geometry, [None, case.shapes[1]], (False, True)) for case in measured]
    assert is_single_component(annotated_shapes(measured + partial, 0), SETTINGS)


@pytest.mark.parametrize(
    ("changes", "parents"),
    [({"sides": (5,) * 10}, {"spot": "organ"}), ({"contrast": 0}, {"spot": "organ"}), ({}, {})],
    ids=["a part of the organ", "no contrast", "not nested"],
)
def test_only_a_visible_lesion_in_an_organ_is_synthesised(changes, parents):
    assert not find_lesions(*organ_cases(**changes), NAMES, parents, SETTINGS)
