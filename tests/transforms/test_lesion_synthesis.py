"""Synthetic lesions."""

import numpy as np
import pytest
import torch
from transforms.organs import NAMES, PLAN, PREPROCESSING, organ_cases

from graftseg.config.planning import PlanningSettings
from graftseg.planning.lesions import find_lesions


@pytest.mark.parametrize("slab", [False, True])
def test_a_synthetic_lesion_has_the_real_contrast_and_stays_in_its_organ(slab):
    (lesion,) = find_lesions(*organ_cases(), NAMES, {"spot": "organ"}, PlanningSettings())
    plan = PLAN.replace(preprocessing=PREPROCESSING.replace(slab=slab))
    rng, contrasts = np.random.default_rng(0), []
    for _ in range(20):
        planes, labels = torch.zeros(3, 64, 64), torch.zeros(3, 3 if slab else 1, 64, 64)
        labels[0, :, 8:56, 8:40] = 1
        lesion.synthesise(planes, labels, plan, rng)
        assert labels[1].any() and (labels[1] <= labels[0]).all() and not planes[:, labels[0, 0] == 0].any()
        contrasts += planes[1][labels[1, int(slab)] == 1].tolist()
    assert np.median(np.abs(contrasts)) * 100 == pytest.approx(3, rel=0.25)
    assert 0.5 < (np.array(contrasts) < 0).mean() < 1
