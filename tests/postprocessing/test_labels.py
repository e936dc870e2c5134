import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from graftseg.config.prediction import Postprocessing
from graftseg.labels.hierarchy import ancestors
from graftseg.postprocessing.cleanup import remove_small_components
from graftseg.postprocessing.joining import join
from graftseg.postprocessing.segmentation import Segmentation
from graftseg.store.records import Structure

PARENTS = {"tumour": "liver", "necrosis": "tumour"}
VALUES = {"liver": 6, "spleen": 1, "tumour": 300, "necrosis": 7, "kidney": 2}


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.permutations(list(VALUES)),
    st.integers(1, 4),
    arrays(np.uint8, (2, 1, 4, 6), elements=st.integers(0, 9)),
)
def test_a_voxel_keeps_its_label_or_passes_to_a_structure_nested_in_it(names, cut, predictions):
    experts = [names[:cut], names[cut:]]
    maps = [Segmentation(own, predicted % (len(own) + 1)) for own, predicted in zip(experts, predictions, strict=True)]
    before = join(maps[:1], experts[:1], VALUES, PARENTS, {})
    after = join(maps, experts, VALUES, PARENTS, {})
    name_of = {0: None} | {value: name for name, value in VALUES.items()}
    for old, new, index in zip(before.flat, after.flat, maps[1].indices.flat, strict=True):
        claim = [None, *experts[1]][index]
        wins = not old or name_of[old] in ancestors(claim, PARENTS)
        assert name_of[new] == (claim if wins else name_of[old])


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.permutations(list(VALUES)), arrays(np.bool_, (len(VALUES), 1, 3, 5)))
def test_with_any_number_of_experts_a_label_only_ever_passes_inward_or_from_a_host(names, predictions):
    hosts, name_of = {"tumour": ["spleen"]}, {0: None} | {value: name for name, value in VALUES.items()}
    maps = [Segmentation([name], predicted.view(np.uint8)) for name, predicted in zip(names, predictions, strict=True)]
    joined = [join(maps[:count], [[name] for name in names[:count]], VALUES, PARENTS, hosts) for count in range(1, 6)]
    assert np.array_equal(joined[-1] > 0, predictions.any(axis=0))
    for before, after, name, predicted in zip(joined, joined[1:], names[1:], predictions[1:], strict=False):
        around = {*ancestors(name, PARENTS), *(["spleen"] if name in ("tumour", "necrosis") else [])}
        takes = predicted & np.isin(before, [value for value, old in name_of.items() if old is None or old in around])
        assert np.array_equal(after, np.where(takes, VALUES[name], before.astype(int)))


def test_an_experts_unwanted_structure_counts_as_the_one_around_it():
    maps = [Segmentation(["liver", "tumour", "spleen"], np.array([[[0, 1, 2, 3]]], np.uint8))]
    assert join(maps, [["liver"]], {"liver": 6}, PARENTS, {}).tolist() == [[[0, 6, 6, 0]]]


def _cleaned(row, confidence=150, changes=(), **single_component):
    labels = np.array([[row]], np.uint8)
    structures = [
        Structure(name=name, value=0, data_value=0, single_component=one) for name, one in single_component.items()
    ]
    remove_small_components(
        labels, np.full_like(labels, confidence), structures, PARENTS, Postprocessing(**dict(changes))
    )
    return labels.ravel().tolist()


def test_false_positives_go_while_a_large_second_component_and_scattered_lesions_stay():
    row = [1, 1, 2, 1, 1, 1, 0, 1, 2, 0, 1, 1, 1, 0, 3, 3, 3, 0, 3]
    assert _cleaned(row, liver=True, tumour=False, node=False) == [*row[:7], 0, 0, *row[9:]]


def test_a_confident_second_lesion_stays_but_not_a_second_organ():
    row = [1, 1, 1, 0, 1, 0, 2]
    assert _cleaned(row[:5], 250, mole=True) == row[:5]
    assert _cleaned(row[:5], 150, mole=True) == [1, 1, 1, 0, 0]
    assert _cleaned(row, 250, spleen=True, kidney=True) == [1, 1, 1, 0, 0, 0, 2]


def test_settings_decide_which_components_are_small_and_which_are_confident():
    row = [1, 1, 1, 0, 1]
    assert _cleaned(row, changes={"least_component_share": 0.3}, mole=True) == row
    assert _cleaned(row, changes={"second_lesion_probability": 0.5}, mole=True) == row


def test_a_nested_false_positive_leaves_no_hole_in_its_parent():
    assert _cleaned([2, 2, 2, 1, 2, 1, 0, 2], liver=True, tumour=True) == [2, 2, 2, 1, 1, 1, 0, 0]
