import pytest
import torch

from graftseg.config.routing import RouterSettings
from graftseg.routing.features import Features, ScanMetadata
from graftseg.routing.supports import Mahalanobis, Supports
from graftseg.store.records import Limits, Range


def test_the_spread_distance_is_a_mahalanobis_distance_with_a_ridge():
    torch.manual_seed(0)
    supports, features = torch.randn(6, 10).double(), torch.randn(3, 10).double()
    centred, offsets = supports - supports.mean(0), features - supports.mean(0)
    metric = torch.linalg.inv(torch.eye(10) + centred.T @ centred / (0.3 * centred.square().sum(1).mean()))
    torch.testing.assert_close(
        torch.tensor([Mahalanobis(supports, 0.3).distance(each) for each in features], dtype=torch.double),
        ((offsets @ metric) * offsets).sum(1).sqrt(),
    )


@pytest.mark.parametrize(("changes", "factor"), [({}, 4), ({"modality_penalty": 1}, 2), ({"size_penalty": 0}, 2)])
def test_another_modality_and_coarser_pixels_lengthen_the_distance_as_the_recipe_says(changes, factor):
    settings = RouterSettings(supports=2, method="nearest", backbone_blocks=1, **changes)
    limits = Limits.model_construct(hounsfield=True, colour=False, sizes_mm={"pixel": Range(low=1, high=1)})
    supports = Supports({"supports": torch.eye(2)}, settings, limits)
    distance = supports.distance(Features(torch.zeros(2), None), ScanMetadata(False, False, {"pixel": 8}))
    assert distance.own == pytest.approx(factor)
