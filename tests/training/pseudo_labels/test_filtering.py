"""Which parts of the teacher's prediction become pseudo-labels."""

import math
from types import SimpleNamespace

import numpy as np
import torch

from graftseg.config.adaptation import DEFAULT_FILTERING
from graftseg.store.priors import Prior, Spread
from graftseg.training.pseudo_labels.filtering import filter_pseudo_labels
from graftseg.training.pseudo_labels.predictions import RawPrediction

SHAPE, UNKNOWN = (40, 60, 60), 3
LARGE, SMALL = np.s_[24:36, 10:30, 10:30], np.s_[20:28, 38:48, 38:48]


def prior(voxels, position=(0, 0, 0), presence=1.0, components=1, is_dark=False):
    position = tuple(Spread(middle=middle, scatter=1) for middle in position)
    size = Spread(middle=math.log(voxels), scatter=0.2 if presence == 1 else 1.5)
    return Prior(presence=presence, components=components, log_size=size, position=position, is_dark=is_dark)


ORGANS = [prior(4800, (3, -12, -12)), prior(800, (-3, 12, 12))]


def pseudo_labels(predicted, tissues=((LARGE, 1), (SMALL, 2)), priors=ORGANS, is_ct=False, **settings):
    """`predicted` has each component's box, structure and probability, and `tissues` each tissue's box and value."""
    values, outer, probability = np.zeros(SHAPE, np.float32), np.ones(SHAPE, np.uint8), np.zeros(SHAPE, np.float32)
    for box, value in tissues:
        values[box] = value
    for box, structure, own in predicted:
        outer[box], probability[box] = structure, own
    prediction = RawPrediction(outer, probability, np.zeros_like(outer), np.zeros(SHAPE, bool), np.ones(3), (0, 1, 2))
    entry = SimpleNamespace(darkest=torch.tensor([-2.0]))
    outermost = {index: [index] for index in range(len(priors))}
    slices, settings = torch.from_numpy(values)[:, None], DEFAULT_FILTERING.replace(**settings)
    return filter_pseudo_labels(prediction, entry, slices, outermost, priors, not is_ct, settings)


def test_a_false_organ_far_from_the_others_is_background_though_it_is_larger_and_more_probable():
    false = np.s_[0:9, 10:21, 40:50]
    result = pseudo_labels([(LARGE, 1, 0.95), (SMALL, 2, 0.9), (false, 2, 0.99)], ((LARGE, 1), (SMALL, 2), (false, 2)))
    codes = result.encoded.codes
    assert (codes[LARGE] == 1).all() and (codes[SMALL] == 2).all()
    assert not codes[false].any() and result.false_positives[false].all()


def test_a_leak_into_other_tissue_is_cut_off_and_matching_tissue_beside_the_organ_is_unknown():
    leak, missed = np.s_[24:36, 30:36, 10:30], np.s_[24:36, 5:10, 10:30]
    codes = pseudo_labels([(LARGE, 1, 0.95), (leak, 1, 0.95)], ((LARGE, 1), (missed, 1))).encoded.codes
    assert (codes[LARGE] == 1).all() and not codes[24:36, 32:36, 10:30].any()
    assert (codes[24:36, 6:9, 10:30] == UNKNOWN).all()


def test_a_dimmer_end_of_which_the_teacher_is_confident_stays_except_in_ct():
    end = np.s_[36:37, 10:30, 10:30]
    predicted, tissues = [(LARGE, 1, 0.95), (end, 1, 0.95)], ((LARGE, 1), (end, 0.4))
    assert (pseudo_labels(predicted, tissues).encoded.codes[end] == 1).all()
    assert not (pseudo_labels(predicted, tissues, is_ct=True).encoded.codes[end] == 1).any()


def test_an_organ_of_two_intensities_is_left_whole():
    codes = pseudo_labels([(LARGE, 1, 0.95)], ((LARGE, 1), (np.s_[24:36, 22:30, 10:30], 2.5))).encoded.codes
    assert (codes[LARGE] == 1).all()


def test_an_organ_takes_nothing_from_a_neighbour_of_the_same_intensity():
    beside = np.s_[24:32, 30:40, 10:20]
    priors = [prior(4800), prior(800, (-2, 15, -5))]
    codes = pseudo_labels([(LARGE, 1, 0.95), (beside, 2, 0.95)], ((LARGE, 1), (beside, 1)), priors).encoded.codes
    assert (codes[LARGE] == 1).all() and (codes[beside] == 2).all()


def test_only_an_organ_that_was_predicted_too_small_grows_into_matching_tissue():
    faint = np.s_[24:36, 30:45, 10:30]
    predicted, tissues = [(LARGE, 1, 0.95), (faint, 1, 0.2)], ((LARGE, 1), (faint, 1))
    assert not pseudo_labels(predicted, tissues, [prior(4800)]).encoded.codes[30, 36:45, 10:30].any()
    assert pseudo_labels(predicted, tissues, [prior(6500)]).encoded.codes[30, 36:45, 10:30].all()


def test_air_is_no_organ_unless_the_organ_was_dark_in_the_source():
    air = np.s_[24:36, 30:58, 10:30]
    predicted, tissues = [(LARGE, 1, 0.9), (air, 1, 0.99)], ((LARGE, 1), (air, -2))
    assert not pseudo_labels(predicted, tissues).encoded.codes[30, 35:55, 12:28].any()
    assert (pseudo_labels(predicted, tissues, [prior(6700, is_dark=True)]).encoded.codes[30, 35:55, 12:28] == 1).all()


def test_a_faint_organ_is_kept_with_a_lower_score_and_one_that_was_not_found_is_not_called_absent():
    faint = pseudo_labels([(LARGE, 1, 0.95), (SMALL, 2, 0.3)])
    assert faint.scores[1] < faint.scores[0] and faint.encoded.codes[SMALL].all()
    assert faint.encoded.annotated == (True, True)
    assert pseudo_labels([(LARGE, 1, 0.95)]).encoded.annotated == (True, False)


def test_the_threshold_of_a_faint_organ_never_falls_below_the_least_probability():
    assert pseudo_labels([(LARGE, 1, 0.95), (SMALL, 2, 0.3)], least_probability=0.4).encoded.annotated == (True, False)


def test_scattered_lesions_keep_every_component_and_a_faint_one_is_unknown():
    faint = np.s_[2:4, 2:5, 2:5]
    result = pseudo_labels(
        [(LARGE, 1, 0.9), (SMALL, 1, 0.9), (faint, 1, 0.3)], priors=[prior(500, presence=0.6, components=5)]
    )
    codes = result.encoded.codes
    assert (codes[LARGE] == 1).all() and (codes[SMALL] == 1).all() and (codes[faint] == 2).all()
