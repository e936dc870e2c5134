import pytest
import torch
from networks.specs import spec_of

from graftseg.config.recipe_files import load_recipe
from graftseg.networks import lora
from graftseg.networks.backbones.checkpoints import fetch
from graftseg.networks.building import build_network
from graftseg.networks.contract import patch_coordinates
from graftseg.networks.segmenter import Segmenter
from graftseg.runtime.devices import Compute

IMAGES = torch.randn(2, 1, 32, 48, generator=torch.Generator().manual_seed(0))
COORDINATES = patch_coordinates(2, 3).expand(2, -1, -1, -1)


@pytest.fixture(scope="module")
def pretrained():
    return fetch(load_recipe("default").backbone)


def _trained(pretrained, stack, recipe="default", structures=2):
    network = Segmenter(spec_of(load_recipe(recipe), pretrained, stack, heads=structures))
    lora.attach(network, 8)
    for _, layer in lora.layers(network):
        torch.nn.init.normal_(layer.up, std=0.05)
    network(IMAGES, COORDINATES)
    return network.eval()


def test_a_stacked_layer_follows_equation_5(pretrained):
    torch.manual_seed(0)
    first = _trained(pretrained, []).own_weights()
    second = _trained(pretrained, [first]).own_weights()
    layer, name = _trained(pretrained, [first, second]).backbone.blocks[0].ffn_in, "backbone.blocks.0.ffn_in"
    x = torch.randn(384)
    expected = pretrained.weights["blocks.0.ffn_in.weight"] @ x + pretrained.weights["blocks.0.ffn_in.bias"]
    for up, down in [(e[f"{name}.up"], e[f"{name}.down"]) for e in (first, second)] + [(layer.up, layer.down)]:
        expected = expected + up @ (down @ x)
    torch.testing.assert_close(layer(x[None])[0], expected)


def test_new_updates_change_nothing_until_trained_and_only_they_are_trained(pretrained):
    network = Segmenter(spec_of(load_recipe("default"), pretrained)).eval()
    before = network(IMAGES, COORDINATES)
    lora.attach(network, 8)
    torch.testing.assert_close(network(IMAGES, COORDINATES), before)
    trained = {name for name, weight in network.backbone.blocks[0].named_parameters() if weight.requires_grad}
    roles = ("query", "key", "value", "out", "ffn_in", "ffn_out")
    assert trained == {f"{role}.{factor}" for role in roles for factor in ("up", "down")}


@pytest.mark.parametrize("recipe", ["default", "setr-moe"])
def test_merging_for_prediction_keeps_the_outputs_and_the_shared_backbone(pretrained, recipe):
    torch.manual_seed(0)
    original = {name: tensor.clone() for name, tensor in pretrained.weights.items()}
    stack = [_trained(pretrained, []).own_weights()]
    trained = _trained(pretrained, stack, recipe)
    merged = build_network(spec_of(load_recipe(recipe), pretrained, stack))
    merged.frozen(trained.own_weights(), Compute(torch.device("cpu"), torch.float32, 1))
    assert all(layer.up is None for _, layer in lora.layers(merged))
    torch.testing.assert_close(merged(IMAGES, COORDINATES), trained(IMAGES, COORDINATES), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(dict(pretrained.weights), original, atol=0, rtol=0)


def test_continuing_matches_heads_by_structure_name(pretrained):
    earlier, later = _trained(pretrained, []), _trained(pretrained, [], structures=3)
    later.continue_from(earlier.own_weights(), ["a", "b"], ["b", "c", "a"])
    torch.testing.assert_close(later(IMAGES, COORDINATES)[:, [2, 0]], earlier(IMAGES, COORDINATES))


@pytest.mark.parametrize(
    ("recipe", "least", "most"), [("default", 3e5, 1e6), ("setr-moe", 3.3e6, 3.5e6), ("swin-moe", 2.2e6, 2.5e6)]
)
def test_experts_have_the_stated_size(recipe, least, most):
    recipe = load_recipe(recipe)
    network = Segmenter(spec_of(recipe, fetch(recipe.backbone), [], 1, 7, 13, 2, recipe.gate and torch.zeros(512)))
    lora.attach(network, recipe.updates.rank)
    assert least < sum(weight.numel() for weight in network.parameters() if weight.requires_grad) < most
