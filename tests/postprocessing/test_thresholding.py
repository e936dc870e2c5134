import numpy as np
import pytest
import torch
from torch.nn import functional as F

from graftseg.config.prediction import Postprocessing
from graftseg.postprocessing.probabilities import resample_probabilities
from graftseg.postprocessing.steps import Grid, threshold
from graftseg.store.records import Structure


@pytest.mark.parametrize("shape", [(7, 9), (40, 33), (16, 24), (1, 300)])
def test_crops_hold_what_resampling_the_whole_slice_gives(shape):
    plane = torch.zeros(3, 16, 24)
    plane[0, :3, 5:9], plane[2, 7:9, 20:] = torch.rand(3, 4) / 2 + 0.5, 1
    found = np.zeros((3, *shape), np.float32)
    for crop in resample_probabilities(plane.numpy(), shape, Postprocessing().negligible_probability):
        found[crop.head][crop.box] = crop.probabilities
    assert found == pytest.approx(F.interpolate(plane[None], shape, mode="bilinear")[0].numpy(), abs=1e-5)


def test_an_auxiliary_label_takes_no_voxel_from_the_experts_own_structures():
    own = Structure(name="ball", value=1, data_value=1, single_component=False)
    heads, probabilities = (
        [own, own.replace(name="organ", is_auxiliary=True)],
        np.float32([[[0.6, 0.4, 0]], [[1, 1, 0]]]),
    )
    segmentation, _ = threshold([(0, probabilities)], Grid((1, 1, 3)), heads, {}, Postprocessing())
    assert segmentation.indices.tolist() == [[[1, 2, 0]]]
