"""Shapes whose answers can be worked out on paper, empty masks and bad input."""

import math

import numpy as np
import pytest

from graftseg.labels.maps import Mask
from graftseg.metrics import Score, score
from graftseg.runtime.errors import DataError, GraftsegError

ISOTROPIC = (1.0, 1.0, 1.0)


def box(shape: tuple[int, int, int], where: tuple[slice | int, ...]) -> Mask:
    mask = np.zeros(shape, bool)
    mask[where] = True
    return mask


def metrics(result: Score) -> tuple[float | None, ...]:
    return result.dice, result.hd95, result.asd, result.surface_dice


CUBE = box((7, 7, 7), np.s_[2:5, 2:5, 2:5])
EMPTY = np.zeros_like(CUBE)


@pytest.mark.parametrize("mask", [CUBE, ~EMPTY, np.ones((1, 1, 5), bool), np.ones((1, 1, 1), bool)])
def test_identical_masks_score_perfectly(mask: Mask) -> None:
    assert metrics(score("a", "liver", mask, mask, ISOTROPIC, tolerance_mm=0)) == (100, 0, 0, 100)


@pytest.mark.parametrize(("voxel", "distance_mm"), [((1, 0, 0), 6), ((0, 1, 0), 1.5), ((0, 0, 1), 0.5), ((1, 2, 4), 7)])
def test_each_axis_has_its_own_spacing(voxel: tuple[int, int, int], distance_mm: float) -> None:
    result = score("a", "liver", box((5, 5, 5), voxel), box((5, 5, 5), (0, 0, 0)), (6.0, 1.5, 0.5))
    assert (result.hd95, result.asd) == pytest.approx((distance_mm, distance_mm))
    assert result.unit == "mm"


def test_a_cube_around_its_centre_voxel_pools_both_surfaces() -> None:
    # From the cube: 6 faces at 1, 12 edges at sqrt 2, 8 corners at sqrt 3. From the centre: one voxel at 1.
    centre = box((7, 7, 7), (3, 3, 3))
    expected = (200 / 28, math.sqrt(3), (7 + 12 * math.sqrt(2) + 8 * math.sqrt(3)) / 27, 100 * 19 / 27)
    for predicted, reference in [(CUBE, centre), (centre, CUBE)]:
        assert metrics(score("a", "liver", predicted, reference, ISOTROPIC, 1.5)) == pytest.approx(expected)


def test_hd95_interpolates_the_worse_direction() -> None:
    # From the line, distances are 0, 1, ..., 10; pooled with the other direction's 0 they would give 9.45.
    line, end = box((3, 3, 11), np.s_[1, 1, :]), box((3, 3, 11), (1, 1, 0))
    assert score("a", "liver", line, end, ISOTROPIC).hd95 == pytest.approx(9.5)


def test_one_false_positive_voxel_moves_asd_but_not_hd95() -> None:
    reference = box((7, 7, 60), np.s_[2:5, 2:5, 2:5])
    result = score("a", "liver", reference | box((7, 7, 60), (3, 3, 57)), reference, ISOTROPIC)
    assert (result.hd95, result.asd) == pytest.approx((0, 53 / (27 + 26)))


@pytest.mark.parametrize("flat_axis", [0, 1, 2])
def test_a_2d_image_is_scored_on_its_contours_in_pixels(flat_axis: int) -> None:
    # The outer contour has 12 pixels at 1 and 4 corners at sqrt 2; the inner one has 8 pixels at 1.
    outer = np.moveaxis(box((1, 9, 9), np.s_[:, 2:7, 2:7]), 0, flat_axis)
    inner = np.moveaxis(box((1, 9, 9), np.s_[:, 3:6, 3:6]), 0, flat_axis)
    result = score("a", "lesion", outer, inner, None, tolerance_mm=1)
    expected = (200 * 9 / 34, math.sqrt(2), (20 + 4 * math.sqrt(2)) / 24, 100 * 20 / 24)
    assert metrics(result) == pytest.approx(expected)
    assert (result.unit, result.predicted_voxels, result.reference_voxels) == ("px", 25, 9)


def test_a_single_slice_uses_only_its_in_plane_spacing() -> None:
    result = score("a", "liver", box((1, 4, 4), (0, 1, 2)), box((1, 4, 4), (0, 0, 0)), (0.0, 3.0, 2.0))
    assert (result.hd95, result.unit) == (5, "mm")


def test_a_structure_one_slice_thick_in_a_volume_is_all_surface() -> None:
    outer, inner = box((3, 9, 9), np.s_[1, 2:7, 2:7]), box((3, 9, 9), np.s_[1, 3:6, 3:6])
    assert score("a", "liver", outer, inner, ISOTROPIC).asd == pytest.approx((12 + 4 * math.sqrt(2)) / 34)


@pytest.mark.parametrize(("tolerance_mm", "expected"), [(2.0, 100), (1.999, 0)])
def test_the_tolerance_is_inclusive_despite_float32_spacing(tolerance_mm: float, expected: float) -> None:
    step = float(np.float32(0.4))
    near, far = box((6, 6, 6), (0, 0, 0)), box((6, 6, 6), (0, 0, 5))
    assert score("a", "liver", near, far, (step, step, step), tolerance_mm).surface_dice == expected


def test_an_empty_prediction_scores_zero_and_has_no_distances() -> None:
    result = score("a", "liver", EMPTY, CUBE, ISOTROPIC)
    assert result == Score("a", "liver", 0, None, None, 0, 0, 27, "mm")
    assert (result.missed, result.false_positive) == (True, False)


@pytest.mark.parametrize(("predicted", "voxels"), [(CUBE, 27), (EMPTY, 0)])
def test_an_empty_reference_has_no_metrics(predicted: Mask, voxels: int) -> None:
    result = score("a", "liver", predicted, EMPTY, ISOTROPIC)
    assert result == Score("a", "liver", None, None, None, None, voxels, 0, "mm")
    assert (result.missed, result.false_positive) == (False, voxels > 0)


def test_scoring_leaves_the_masks_as_they_were() -> None:
    predicted, reference = CUBE.copy(), ~EMPTY
    score("a", "liver", predicted, reference, ISOTROPIC)
    assert np.array_equal(predicted, CUBE)
    assert reference.all()


def test_masks_on_different_grids_are_refused_by_case_name() -> None:
    with pytest.raises(DataError, match=r"case_07: .*\(6, 7, 7\).*\(7, 7, 7\)"):
        score("case_07", "liver", CUBE[1:], CUBE, ISOTROPIC)


@pytest.mark.parametrize("step", [0.0, -1.0, math.nan, math.inf])
def test_impossible_spacing_is_refused_by_case_name(step: float) -> None:
    with pytest.raises(DataError, match="case_07: the spacing"):
        score("case_07", "liver", CUBE, CUBE, (1.0, step, 1.0))


@pytest.mark.parametrize("tolerance_mm", [-1.0, math.nan, math.inf])
def test_an_impossible_tolerance_is_refused(tolerance_mm: float) -> None:
    with pytest.raises(GraftsegError, match="tolerance"):
        score("a", "liver", CUBE, CUBE, ISOTROPIC, tolerance_mm)
