import numpy as np
from hypothesis import given, settings
from hypothesis.extra.numpy import array_shapes, arrays

from graftseg.labels.boxes import box_around, boxes


@settings(derandomize=True, deadline=None)
@given(arrays(np.bool_, array_shapes(max_dims=3)))
def test_the_box_around_a_mask_is_that_of_its_label(mask):
    assert [box_around(mask)] == boxes(mask.astype(np.uint8), [[1]])
