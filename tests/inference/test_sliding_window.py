"""Prediction along a scan, with a stand-in network that marks whatever is bright."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.nn import functional as F

from graftseg.config.augmentation import Augmentation
from graftseg.config.plan import Plan
from graftseg.config.prediction import Inference, RegionOfInterest
from graftseg.config.preprocessing import Preprocessing, Window
from graftseg.inference.segmenting import InferenceOptions, LoadedExpert
from graftseg.inference.sliding_window import interpolated, smoothed
from graftseg.inference.test_time_augmentation import tta_transforms
from graftseg.inference.tiling import tiled_logits
from graftseg.metrics import dice
from graftseg.networks.contract import patch_coordinates
from graftseg.runtime.devices import Compute
from graftseg.scans import Scan
from graftseg.store.records import Structure

CPU = Compute(torch.device("cpu"), torch.float32, 1)
PLAIN = Preprocessing(windows=(Window(low=0, high=2, centre=0, spread=100),), slice_axis=0, pixel_mm=1)
BALL = Structure(name="ball", value=1, data_value=1, single_component=False)


def _ball(gap_mm, radius_mm=20, length_mm=200):
    x, y, z = np.ogrid[:96, :96, 0:length_mm:gap_mm]
    return Scan.from_array((x - 30) ** 2 + (y - 60) ** 2 + (z - 70) ** 2 < radius_mm**2, (1, 1, gap_mm))


def _plan(preprocessing=PLAIN, mirror=False, **inference):
    augmentation = Augmentation.model_construct(mirror=mirror)
    return Plan.model_construct(
        preprocessing=preprocessing, inference=Inference(**inference), augmentation=augmentation
    )


def _segment(scan, preprocessing=PLAIN, **inference):
    """Return the mask, and how many pixels the network was given."""
    given = []

    def network(images, coordinates):
        given.append(images.numel())
        return (images[:, None] if preprocessing.slab else images) * 2000 - 10

    return LoadedExpert(network, _plan(preprocessing, **inference), [BALL], {}, CPU).segment(scan).indices > 0, sum(
        given
    )


def test_smoothing_is_a_gaussian_that_keeps_its_weight_at_the_ends():
    values = np.random.default_rng(0).random(9)
    found = list(smoothed(enumerate(torch.tensor(values)), 1.1))
    blurred, weight = (ndimage.gaussian_filter1d(v, 1.1, mode="constant", radius=2) for v in (values, np.ones(9)))
    assert [index for index, _ in found] == list(range(9))
    assert [float(value) for _, value in found] == pytest.approx(blurred / weight)
    assert [index for index, _ in smoothed([(4, torch.ones(()))], 3)] == [4]


def test_slices_between_predicted_ones_are_interpolated():
    found = list(interpolated([(3, torch.tensor(1.0)), (7, torch.tensor(3.0))], range(2, 10)))
    assert [(index, float(value)) for index, value in found] == list(enumerate([1, 1, 1.5, 2, 2.5, 3, 3, 3], 2))


def test_thin_slices_cost_no_more_than_the_plans_step():
    scan = _ball(0.5)
    mask, given = _segment(scan, step_mm=2)
    assert dice(mask, scan.pixels[0] > 0) > 97 and given < 0.26 * scan.pixels.size


@pytest.mark.parametrize(("gap_mm", "length_mm", "least"), [(2, 200, 100), (5, 200, 100), (0.7, 200, 97), (2, 74, 100)])
def test_slabs_put_every_slice_back_in_its_place(gap_mm, length_mm, least):
    scan = _ball(gap_mm, length_mm=length_mm)
    mask, _ = _segment(scan, PLAIN.replace(slab=True, context_mm=tuple(range(-16, 16, 2))), step_mm=2)
    assert dice(mask, scan.pixels[0] > 0) >= least


def test_a_region_of_interest_saves_most_of_the_work_and_loses_no_voxel():
    scan = _ball(2)
    mask, given = _segment(scan, roi=RegionOfInterest(gap_mm=10, window_px=32, frame=("ball",), follows=True))
    assert np.array_equal(mask, scan.pixels[0] > 0) and given < 0.5 * scan.pixels.size


def test_an_organ_that_slips_between_the_sparse_slices_is_still_segmented():
    scan = _ball(2, radius_mm=4)
    mask, _ = _segment(scan, roi=RegionOfInterest(gap_mm=40, window_px=32, frame=("ball",), follows=True))
    assert mask.any() and np.array_equal(mask, scan.pixels[0] > 0)


@pytest.mark.parametrize("level", [1.0, 1.8])
def test_a_lesion_is_compared_with_its_own_organ(level):
    spot = _ball(2, radius_mm=6).pixels
    scan = _ball(2)
    scan.pixels[:] = level * scan.pixels - 0.4 * spot

    def network(images, coordinates):
        values = images * 100
        is_normalised = bool(values.min() < 0)
        inside = values > (-0.7 if is_normalised else 0.3)
        return torch.cat([inside, inside & (values < -0.2)], 1) * 20.0 - 10

    roi = RegionOfInterest(gap_mm=10, window_px=32, frame=("ball",), follows=True)
    plan, heads = _plan(roi=roi, normalising_organ="ball"), [BALL, BALL.replace(name="spot")]
    segmentation = LoadedExpert(network, plan, heads, {"spot": "ball"}, CPU).segment(scan)
    assert np.array_equal(segmentation.indices == 2, spot[0] > 0)


@pytest.mark.parametrize("single_component", [False, True])
def test_with_no_frame_only_structures_with_one_component_get_a_region(single_component):
    scan, given = _ball(2), []

    def network(images, coordinates):
        given.append(images.shape[2:])
        return images * 2000 - 10

    plan, heads = (
        _plan(roi=RegionOfInterest(gap_mm=10, window_px=32)),
        [BALL.replace(single_component=single_component)],
    )
    assert np.array_equal(LoadedExpert(network, plan, heads, {}, CPU).segment(scan).indices, scan.pixels[0])
    assert given[-1] == ((80, 80) if single_component else (96, 96))


@pytest.mark.parametrize("transform", tta_transforms(_plan(mirror=True), is_best=True), ids=str)
def test_every_transform_puts_pixels_and_coordinates_back_where_they_were(transform):
    window, whole = (slice(16, 80), slice(32, 128)), patch_coordinates(96, 160).permute(2, 0, 1)

    def network(images, coordinates):
        positions = F.interpolate(coordinates.permute(0, 3, 1, 2), images.shape[2:], mode="bilinear")
        return torch.cat([images, positions.flip(transform.flip)], 1)

    logits = transform.logits(network, whole[None, :, *window], window, (96, 160))[0]
    inner = (slice(None), slice(12, -12), slice(12, -12))
    torch.testing.assert_close(logits[inner], whole[:, *window].repeat(2, 1, 1)[inner], atol=1e-3, rtol=0)


def test_only_what_was_trained_mirrored_is_mirrored_at_best():
    assert not any(transform.flip for transform in tta_transforms(_plan(mirror=False), is_best=True))
    assert any(transform.flip for transform in tta_transforms(_plan(mirror=True), is_best=True))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_probabilities_are_kept_on_the_scans_own_grid(axis):
    scan, plan = _ball(1, length_mm=96), _plan(PLAIN.replace(slice_axis=axis))
    expert = LoadedExpert(lambda images, _: images * 2000 - 10, plan, [BALL], {}, CPU)
    segmentation = expert.segment(scan, InferenceOptions(keeps_probabilities=True))
    assert np.array_equal(segmentation.probabilities["ball"].volume(), scan.pixels[0] * 255)


@pytest.mark.parametrize("tokens", [(1, 1), (3, 29), (61, 50)])
def test_tiles_leave_no_seam_and_keep_their_coordinates(tokens):
    def network(images, coordinates):
        assert max(coordinates.shape[1:3]) <= 28
        return F.avg_pool2d(images, 9, 1, 4) + F.interpolate(coordinates.permute(0, 3, 1, 2), scale_factor=16)

    slices = torch.randn(1, 2, *(16 * count for count in tokens))
    positions = F.interpolate(patch_coordinates(*tokens).permute(2, 0, 1)[None], scale_factor=16)
    torch.testing.assert_close(
        tiled_logits(network, slices, patch_coordinates(*tokens)), F.avg_pool2d(slices, 9, 1, 4) + positions
    )
