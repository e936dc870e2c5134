import numpy as np
import pytest
from scans.builders import noise

from graftseg.labels.runs import recode


@pytest.mark.parametrize("turn", [np.asarray, np.transpose, np.flip])
def test_recoding_gives_each_voxel_its_entry_in_any_memory_order(turn):
    codes, values = turn(noise(3, 4, 5, top=4)), np.array([7, 0, 300, 1, 2])
    recoded = recode(codes, {code: int(values[code]) for code in (3, 1, 4, 0, 2)})
    assert recoded.dtype == np.uint16 and np.array_equal(recoded, values[codes])
