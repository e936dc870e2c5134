import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torch.nn import functional as F

from graftseg.inference.tiling import tiled_logits
from graftseg.labels.hierarchy import ancestors
from graftseg.networks.contract import patch_coordinates
from graftseg.postprocessing.cleanup import remove_small_components
from graftseg.postprocessing.joining import join
from graftseg.postprocessing.segmentation import Segmentation
from graftseg.routing.supports import Spread
from graftseg.store.records import Structure

PARENTS = {"tumour": "liver", "necrosis": "tumour"}
VALUES = {"liver": 6, "spleen": 1, "tumour": 300, "necrosis": 7, "kidney": 2}


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.permutations(list(VALUES)),
    st.integers(1, 4),
    arrays(np.uint8, (2, 1, 4, 6), elements=st.integers(0, 9)),
)
def test_a_voxel_keeps_its_label_or_passes_to_a_structure_nested_in_it(names, cut, draws):
    experts = [names[:cut], names[cut:]]
    maps = [Segmentation(own, draw % (len(own) + 1)) for own, draw in zip(experts, draws, strict=True)]
    before = join(maps[:1], experts[:1], VALUES, PARENTS, {})
    after = join(maps, experts, VALUES, PARENTS, {})
    name_of = {0: None} | {value: name for name, value in VALUES.items()}
    for old, new, drawn in zip(before.flat, after.flat, maps[1].indices.flat, strict=True):
        claim = [None, *experts[1]][drawn]
        wins = not old or name_of[old] in ancestors(claim, PARENTS)
        assert name_of[new] == (claim if wins else name_of[old])


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.permutations(list(VALUES)), arrays(np.bool_, (len(VALUES), 1, 3, 5)))
def test_with_any_number_of_experts_a_label_only_ever_passes_inward_or_from_a_host(names, draws):
    hosts, name_of = {"tumour": ["spleen"]}, {0: None} | {value: name for name, value in VALUES.items()}
    maps = [Segmentation([name], draw.view(np.uint8)) for name, draw in zip(names, draws, strict=True)]
    joined = [join(maps[:count], [[name] for name in names[:count]], VALUES, PARENTS, hosts) for count in range(1, 6)]
    assert np.array_equal(joined[-1] > 0, draws.any(axis=0))
    for before, after, name, draw in zip(joined, joined[1:], names[1:], draws[1:], strict=False):
        around = {*ancestors(name, PARENTS), *(["spleen"] if name in ("tumour", "necrosis") else [])}
        takes = draw & np.isin(before, [value for value, old in name_of.items() if old is None or old in around])
        assert np.array_equal(after, np.where(takes, VALUES[name], before.astype(int)))


def test_an_experts_unwanted_structure_counts_as_the_one_around_it():
    maps = [Segmentation(["liver", "tumour", "spleen"], np.array([[[0, 1, 2, 3]]], np.uint8))]
    assert join(maps, [["liver"]], {"liver": 6}, PARENTS, {}).tolist() == [[[0, 6, 6, 0]]]


def _cleaned(row, confidence=150, **single_component):
    labels = np.array([[row]], np.uint8)
    structures = [
        Structure(name=name, value=0, data_value=0, single_component=one) for name, one in single_component.items()
    ]
    remove_small_components(labels, np.full_like(labels, confidence), structures, PARENTS)
    return labels.ravel().tolist()


def test_strays_go_while_a_rival_piece_and_scattered_lesions_stay():
    row = [1, 1, 2, 1, 1, 1, 0, 1, 2, 0, 1, 1, 1, 0, 3, 3, 3, 0, 3]
    assert _cleaned(row, liver=True, tumour=False, node=False) == [*row[:7], 0, 0, *row[9:]]


def test_a_confident_second_lesion_stays_but_not_a_second_organ():
    row = [1, 1, 1, 0, 1, 0, 2]
    assert _cleaned(row[:5], 250, mole=True) == row[:5]
    assert _cleaned(row[:5], 150, mole=True) == [1, 1, 1, 0, 0]
    assert _cleaned(row, 250, spleen=True, kidney=True) == [1, 1, 1, 0, 0, 0, 2]


def test_a_nested_stray_leaves_no_hole_in_its_parent():
    assert _cleaned([2, 2, 2, 1, 2, 1, 0, 2], liver=True, tumour=True) == [2, 2, 2, 1, 1, 1, 0, 0]


@pytest.mark.parametrize("tokens", [(1, 1), (3, 29), (61, 50)])
def test_tiles_leave_no_seam_and_keep_their_places(tokens):
    def network(images, places):
        assert max(places.shape[1:3]) <= 28
        return F.avg_pool2d(images, 9, 1, 4) + F.interpolate(places.permute(0, 3, 1, 2), scale_factor=16)

    slices = torch.randn(1, 2, *(16 * count for count in tokens))
    positions = F.interpolate(patch_coordinates(*tokens).permute(2, 0, 1)[None], scale_factor=16)
    torch.testing.assert_close(
        tiled_logits(network, slices, patch_coordinates(*tokens)), F.avg_pool2d(slices, 9, 1, 4) + positions
    )


def test_the_spread_distance_is_a_mahalanobis_distance_with_a_ridge():
    torch.manual_seed(0)
    supports, features = torch.randn(6, 10).double(), torch.randn(3, 10).double()
    centred, offsets = supports - supports.mean(0), features - supports.mean(0)
    metric = torch.linalg.inv(torch.eye(10) + centred.T @ centred / (0.3 * centred.square().sum(1).mean()))
    torch.testing.assert_close(
        torch.tensor([Spread(supports).distance(each) for each in features], dtype=torch.double),
        ((offsets @ metric) * offsets).sum(1).sqrt(),
    )
