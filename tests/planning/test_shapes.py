import numpy as np
import pytest

from graftseg.config.planning import NestingRules, PlanningSettings
from graftseg.datasets import Labels, Structure
from graftseg.planning.nesting import enclosing
from graftseg.planning.shapes import is_single_component, measure
from graftseg.transforms.label_codes import EncodedLabels

SETTINGS = PlanningSettings()
STRUCTURES = [Structure(name, value, frozenset({value})) for value, name in ((5, "a"), (900, "b"))]


def _shapes(*boxes):
    values = np.zeros((20, 20, 20), np.uint16)
    for value, box in boxes:
        values[box] = value
    return measure(EncodedLabels.of(Labels(values, None, (True, True)), STRUCTURES), (1, 1, 1))


def test_a_box_is_measured_as_by_hand():
    shape, absent = _shapes((5, np.s_[2:4, 2:5, 10:14]))
    assert absent is None
    assert (shape.voxels, shape.extent.tolist(), shape.faces.tolist()) == (24, [2, 3, 4], [24, 16, 12])
    assert shape.centre == pytest.approx([-0.7, -0.65, 0.2])


def test_the_main_box_is_that_of_the_largest_component():
    single = _shapes((5, np.s_[2:8, 3:8, 4:8]))[0]
    scattered = _shapes((5, np.s_[2:8, 3:8, 4:8]), (5, np.s_[1:3, 12:15, 12:15]))[0]
    assert single.main_corners.tolist() == scattered.main_corners.tolist() == [[2, 3, 4], [8, 8, 8]]


def test_a_structure_that_sometimes_scatters_is_never_cleaned_up():
    connected = _shapes((5, np.s_[2:8, 2:8, 2:8]))[0]
    scattered = _shapes((5, np.s_[2:8, 2:8, 2:8]), (5, np.s_[12:15, 12:15, 12:15]))[0]
    assert is_single_component([connected] * 9 + [None], SETTINGS)
    assert not is_single_component([connected] * 19 + [scattered], SETTINGS)
    assert not is_single_component([connected] * 5, SETTINGS)


def test_a_lesion_needs_many_cases_to_count_as_single():
    lesions = [_shapes((5, np.s_[2:stop, 2:stop, 2:stop]))[0] for stop in (4, 8, 16)]
    assert not is_single_component(lesions * 10, SETTINGS)
    assert is_single_component(lesions * 20, SETTINGS)


@pytest.mark.parametrize(
    ("inner", "expected"),
    [(np.s_[5:8, 5:8, 5:8], 0), (np.s_[3:13, 3:13, 3:13], None), (np.s_[14:17, 5:8, 5:8], None)],
    ids=["a lesion", "a cavity in its wall", "a neighbour"],
)
def test_only_a_small_enclosed_structure_is_nested(inner, expected):
    cases = [_shapes((5, np.s_[2:14, 2:14, 2:14]), (900, inner))]
    assert (enclosing(cases, 1, NestingRules()), enclosing(cases, 0, NestingRules())) == (expected, None)
