import itertools

import pytest
import torch
import transformers
from networks.specs import spec_of

from graftseg.config.recipe_files import load_recipe
from graftseg.networks.backbones.checkpoints import fetch
from graftseg.networks.backbones.swin import SwinBlock, SwinTransformer
from graftseg.networks.segmenter import Segmenter

RECIPE = load_recipe("swin-moe")


@pytest.fixture(scope="module")
def pretrained():
    return fetch(RECIPE.backbone)


@torch.no_grad()
def test_a_stack_of_equal_slices_gives_the_2d_networks_features(pretrained):
    picture = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    oracle = transformers.SwinModel.from_pretrained(RECIPE.backbone.name, revision=RECIPE.backbone.revision)
    stages = SwinTransformer(pretrained)(picture[:, :, None].expand(-1, -1, 10, -1, -1))
    assert [tuple(stage.shape[1:4]) for stage in stages] == [(5, 56, 56), (3, 28, 28), (2, 14, 14), (1, 7, 7)]
    ours = oracle.layernorm(stages[-1].flatten(1, 3))
    torch.testing.assert_close(ours, oracle(picture).last_hidden_state, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("is_shifted", [False, True])
@pytest.mark.parametrize("size", [(5, 9, 16), (2, 7, 3), (9, 8, 14)])
def test_a_token_attends_to_its_own_window_and_no_further(pretrained, size, is_shifted):
    block = SwinBlock(pretrained.architecture, is_shifted).requires_grad_(False)
    block.position_bias.zero_()
    coordinates = torch.tensor(list(itertools.product(*map(range, size))))
    sides = torch.tensor([4, 7, 7])
    windows = (coordinates - sides // 2 * is_shifted * (torch.tensor(size) > sides)) // sides
    together = (windows[:, None] == windows).all(-1)
    weights = together * (-0.5 * (coordinates[:, None, 0] - coordinates[:, 0]).abs()).exp()
    values = torch.randn(1, len(coordinates), 3, 4, generator=torch.Generator().manual_seed(0))
    attended = block.attend_in_windows(size, 0 * values, values, values)
    torch.testing.assert_close(attended[0].flatten(1), weights / weights.sum(1, True) @ values[0].flatten(1))


@pytest.mark.parametrize(("slices", "rows", "columns"), [(2, 2, 2), (6, 3, 5)])
def test_every_slice_and_pixel_gets_logits_whatever_the_size(pretrained, slices, rows, columns):
    network = Segmenter(spec_of(RECIPE, pretrained, [], 2, slices, 3)).eval()
    logits = network(torch.randn(1, 2 * slices, 16 * rows, 16 * columns), torch.zeros(1, rows, columns, 2))
    assert logits.shape == (1, 3, slices, 16 * rows, 16 * columns)
