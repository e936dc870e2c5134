"""Prediction along a scan, with a stand-in network that marks whatever is bright."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.nn import functional as F

from graftseg.config.prediction import RegionOfInterest
from graftseg.config.preprocessing import Preprocessing, Window
from graftseg.inference.segmenting import InferenceOptions
from graftseg.inference.sliding_window import interpolated, smoothed
from graftseg.metrics import dice
from graftseg.networks.contract import patch_coordinates
from graftseg.postprocessing.probabilities import resample_probabilities
from graftseg.postprocessing.thresholding import Thresholding
from graftseg.runtime.devices import Compute
from graftseg.scans import Scan
from graftseg.store.records import Structure

CPU = Compute(torch.device("cpu"), torch.float32, 1)
PLAIN = Preprocessing(windows=(Window(low=0, high=2, centre=0, spread=100),), slice_axis=0, pixel_mm=1)
BALL = Structure(name="ball", value=1, data_value=1, single_component=False)


def _ball(gap_mm, radius_mm=20, length_mm=200):
    x, y, z = np.ogrid[:96, :96, 0:length_mm:gap_mm]
    return Scan.from_array((x - 30) ** 2 + (y - 60) ** 2 + (z - 70) ** 2 < radius_mm**2, (1, 1, gap_mm))


def _segment(scan, **changes):
    """The mask, and how many pixels the network was shown."""
    preprocessing, shown = PLAIN.replace(**changes), []

    def network(images, places):
        shown.append(images.numel())
        return (images[:, None] if preprocessing.slab else images) * 2000 - 10

    return segment(scan, network, preprocessing, [BALL], {}, CPU).indices > 0, sum(shown)


def test_smoothing_is_a_gaussian_that_keeps_its_weight_at_the_ends():
    values = np.random.default_rng(0).random(9)
    found = list(smoothed(enumerate(torch.tensor(values)), 1.1))
    blurred, weight = (ndimage.gaussian_filter1d(v, 1.1, mode="constant", radius=2) for v in (values, np.ones(9)))
    assert [index for index, _ in found] == list(range(9))
    assert [float(value) for _, value in found] == pytest.approx(blurred / weight)
    assert [index for index, _ in smoothed([(4, torch.ones(()))], 3)] == [4]


def test_slices_between_drawn_ones_are_interpolated():
    found = list(interpolated([(3, torch.tensor(1.0)), (7, torch.tensor(3.0))], range(2, 10)))
    assert [(index, float(value)) for index, value in found] == list(enumerate([1, 1, 1.5, 2, 2.5, 3, 3, 3], 2))


def test_thin_slices_cost_no_more_than_the_plans_step():
    scan = _ball(0.5)
    mask, shown = _segment(scan, step_mm=2)
    assert dice(mask, scan.pixels[0] > 0) > 97 and shown < 0.26 * scan.pixels.size


@pytest.mark.parametrize(("gap_mm", "length_mm", "least"), [(2, 200, 100), (5, 200, 100), (0.7, 200, 97), (2, 74, 100)])
def test_slabs_put_every_slice_back_in_its_place(gap_mm, length_mm, least):
    scan = _ball(gap_mm, length_mm=length_mm)
    mask, _ = _segment(scan, slab=True, step_mm=2, context_mm=tuple(range(-16, 16, 2)))
    assert dice(mask, scan.pixels[0] > 0) >= least


def test_locating_saves_most_of_the_work_and_loses_no_voxel():
    scan = _ball(2)
    mask, shown = _segment(scan, roi=RegionOfInterest(gap_mm=10, window_px=32, frame=("ball",), follows=True))
    assert np.array_equal(mask, scan.pixels[0] > 0) and shown < 0.5 * scan.pixels.size


def test_an_organ_that_slips_between_the_sparse_slices_is_still_drawn():
    scan = _ball(2, radius_mm=4)
    mask, _ = _segment(scan, roi=RegionOfInterest(gap_mm=40, window_px=32, frame=("ball",), follows=True))
    assert mask.any() and np.array_equal(mask, scan.pixels[0] > 0)


@pytest.mark.parametrize("level", [1.0, 1.8])
def test_a_lesion_is_judged_against_its_own_organ(level):
    spot = _ball(2, radius_mm=6).pixels
    scan = _ball(2)
    scan.pixels[:] = level * scan.pixels - 0.4 * spot

    def network(images, places):
        values = images * 100
        is_levelled = bool(values.min() < 0)
        inside = values > (-0.7 if is_levelled else 0.3)
        return torch.cat([inside, inside & (values < -0.2)], 1) * 20.0 - 10

    roi = RegionOfInterest(gap_mm=10, window_px=32, frame=("ball",), follows=True)
    preprocessing = PLAIN.replace(roi=roi, normalising_organ="ball")
    segmentation = segment(scan, network, preprocessing, [BALL, BALL.replace(name="spot")], {"spot": "ball"}, CPU)
    assert np.array_equal(segmentation.indices == 2, spot[0] > 0)


@pytest.mark.parametrize("single_piece", [False, True])
def test_with_no_frame_only_structures_in_one_piece_are_located(single_component):
    scan, shown = _ball(2), []

    def network(images, places):
        shown.append(images.shape[2:])
        return images * 2000 - 10

    preprocessing = PLAIN.replace(roi=RegionOfInterest(gap_mm=10, window_px=32))
    segmentation = segment(scan, network, preprocessing, [BALL.replace(single_component=single_component)], {}, CPU)
    assert np.array_equal(segmentation.indices, scan.pixels[0]) and shown[-1] == (
        (80, 80) if single_component else (96, 96)
    )


@pytest.mark.parametrize("shape", [(7, 9), (40, 33), (16, 24), (1, 300)])
def test_patches_hold_what_resampling_the_whole_slice_gives(shape):
    plane = torch.zeros(3, 16, 24)
    plane[0, :3, 5:9], plane[2, 7:9, 20:] = torch.rand(3, 4) / 2 + 0.5, 1
    found = np.zeros((3, *shape), np.float32)
    for patch in resample_probabilities(plane, shape):
        found[patch.place][patch.box] = patch.probabilities
    assert found == pytest.approx(F.interpolate(plane[None], shape, mode="bilinear")[0].numpy(), abs=1e-5)


@pytest.mark.parametrize("look", best_looks(PLAIN, may_mirror=True), ids=str)
def test_every_look_puts_pixels_and_places_back_where_they_were(look):
    window, whole = (slice(16, 80), slice(32, 128)), patch_coordinates(96, 160).permute(2, 0, 1)

    def network(images, places):
        told = F.interpolate(places.permute(0, 3, 1, 2), images.shape[2:], mode="bilinear")
        return torch.cat([images, told.flip(look.flip)], 1)

    logits = look.logits(network, whole[None, :, *window], window, (96, 160))[0]
    inner = (slice(None), slice(12, -12), slice(12, -12))
    torch.testing.assert_close(logits[inner], whole[:, *window].repeat(2, 1, 1)[inner], atol=1e-3, rtol=0)


def test_only_what_was_trained_mirrored_is_mirrored_at_best():
    assert not any(look.flip for look in best_looks(PLAIN, may_mirror=False))
    assert any(look.flip for look in best_looks(PLAIN, may_mirror=True))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_chances_are_kept_on_the_scans_own_grid(axis):
    scan, preprocessing = _ball(1, length_mm=96), PLAIN.replace(slice_axis=axis)
    segmentation = segment(
        scan,
        lambda images, _: images * 2000 - 10,
        preprocessing,
        [BALL],
        {},
        CPU,
        InferenceOptions(keeps_probabilities=True),
    )
    assert np.array_equal(segmentation.probabilities["ball"].volume(), scan.pixels[0] * 255)


def test_a_guide_takes_no_voxel_from_the_experts_own_structures():
    heads = [BALL, BALL.replace(name="organ", is_auxiliary=True)]
    target = np.zeros((1, 3), np.uint8)
    Thresholding.of(
        heads,
        {},
        0.5,
    ).draw(
        resample_probabilities(torch.tensor([[[0.6, 0.4, 0]], [[1, 1, 0.0]]]), (1, 3)), target, np.zeros_like(target)
    )
    assert target.tolist() == [[1, 2, 0]]
