import numpy as np
import pytest

from graftseg.config.prediction import Plausibility
from graftseg.postprocessing.cleanup import remove_organs_outside_scan
from graftseg.postprocessing.plausibility import Measurement, outside_scan
from graftseg.postprocessing.segmentation import Segmentation
from graftseg.store.priors import Prior, Spread
from graftseg.store.records import Structure


def _cube(side, start, probability, usual_side):
    """Measure a cube in a scan of 40 slices."""
    place = (Spread(middle=0, scatter=5),) * 3
    size = Spread(middle=3 * np.log(usual_side), scatter=0.3)
    prior = Prior(presence=1, components=1, log_size=size, place=place, is_dark=False, cut=(0, 0, 0))
    box, confidence = np.s_[start : start + side, 5 : 5 + side, 5 : 5 + side], np.full((40, 40, 40), probability * 255)
    return Measurement.of(np.ones((side,) * 3, bool), box, confidence, np.ones(3), prior, Plausibility())


@pytest.mark.parametrize(
    ("liver_start", "kidney", "is_removed"),
    [
        (0, (4, 20, 0.95), True),  # it ends within the scan, so it is no part of a kidney
        (0, (4, 0, 0.7), True),
        (0, (4, 0, 0.95), False),  # the top of a kidney
        (0, (9, 20, 0.7), False),
        (10, (4, 20, 0.7), False),  # in a whole scan, it may be all that is left of a kidney
    ],
)
def test_a_fragment_is_removed_only_where_its_organ_lies_outside_the_scan(liver_start, kidney, is_removed):
    measurements = {"liver": _cube(20, liver_start, 0.95, 22), "kidney": _cube(*kidney, 10)}
    assert (
        outside_scan(measurements, {name: each.prior for name, each in measurements.items()}) == ["kidney"] * is_removed
    )


def test_an_organ_that_was_removed_has_neither_voxels_nor_a_box():
    measurements = {"liver": _cube(20, 0, 0.95, 22), "kidney": _cube(4, 20, 0.7, 10)}
    indices = np.zeros((40, 40, 40), np.uint8)
    indices[:20, 5:25, 5:25], indices[20:24, 5:9, 5:9] = 1, 2
    organs = [Structure.model_construct(name=name, prior=each.prior) for name, each in measurements.items()]
    segmentation = remove_organs_outside_scan(
        Segmentation(list(measurements), indices, measurements=measurements), organs, {}
    )
    assert segmentation.box("kidney", {}) is None and np.count_nonzero(segmentation.indices) == 20**3
