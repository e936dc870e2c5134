"""Training in bf16 on a CPU. Without instructions for it the CPU emulates bf16, so these run everywhere."""

from importlib.resources import files

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from graftseg.config.recipe_files import load_recipe
from graftseg.config.sources import ModelSource
from graftseg.networks import lora
from graftseg.networks.backbones.checkpoints import fetch
from graftseg.networks.contract import NetworkSpec, patch_coordinates
from graftseg.networks.decoders import input_shape
from graftseg.runtime.devices import Compute
from graftseg.training.losses.segmentation import segmentation_loss

RECIPES = sorted(file.stem for file in files("graftseg.recipes").iterdir() if file.name.endswith(".toml"))


@pytest.fixture(scope="module")
def backbones(tmp_path_factory):
    """A small random ViT, and a small random Swin."""
    torch.manual_seed(0)
    vit = transformers.ViTConfig(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
    swin = transformers.SwinConfig(embed_dim=8, depths=[2, 1, 1, 1], num_heads=[1, 2, 4, 8])
    folder = tmp_path_factory.mktemp("backbones")
    transformers.ViTModel(vit).save_pretrained(folder / "vit")
    transformers.SwinModel(swin).save_pretrained(folder / "swin")
    return {name: fetch(ModelSource(name=str(folder / name))) for name in ("vit", "swin")}


def _gradients(recipe, backbones, dtype):
    """Of one step of the recipe's network, by the name of each trained weight."""
    torch.manual_seed(0)
    compute, slices = Compute(torch.device("cpu"), dtype, 1), 4 if input_shape(recipe).is_slab else 1
    backbone, text = (
        backbones["swin" if input_shape(recipe).is_slab else "vit"],
        torch.randn(5) if recipe.gate else None,
    )
    network = build(recipe, NetworkSpec(backbone, [], recipe.decoder, 1, slices, 2, 1, text))
    lora.attach(network, recipe.updates.rank)
    for _, layer in lora.layers(network):
        torch.nn.init.normal_(layer.up, std=0.05)
    network.place(compute)
    images = torch.nn.functional.interpolate(torch.randn(3, slices, 8, 8), scale_factor=8, mode="bilinear")
    with compute.autocast():
        logits = network(images, patch_coordinates(4, 4).expand(3, -1, -1, -1))
    targets = torch.stack([images > 0.5, images < -0.5], 1).float().reshape(logits.shape)
    segmentation_loss(logits, targets, torch.ones(()), recipe.objective).backward()
    return {name: weight.grad.flatten() for name, weight in network.named_parameters() if weight.grad is not None}


@pytest.mark.parametrize("name", RECIPES)
def test_bf16_gradients_are_close_to_fp32_ones(name, backbones):
    recipe = load_recipe(name)
    narrow = recipe.replace(decoder=recipe.decoder.replace(widths=(8, 8, 8, 8)))
    for each in (recipe, narrow):  # the CPU picks its kernels by shape
        exact, rounded = (_gradients(each, backbones, dtype) for dtype in (torch.float32, torch.bfloat16))
        assert exact.keys() == rounded.keys()
        # A bias before a batch norm has no gradient but rounding errors.
        floor = 0.01 * max(gradient.norm() for gradient in exact.values())
        errors = {key: float((rounded[key] - exact[key]).norm() / exact[key].norm().clamp(min=floor)) for key in exact}
        assert not {key: error for key, error in errors.items() if not error < 0.35}


def test_no_3d_convolution_runs_in_bf16_on_a_cpu(backbones):
    """The faulty kernel is chosen on some processors only, so this holds the rule on the others too."""
    seen = set()

    class Convolutions(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if "convolution" in str(operator) and args[0].ndim == 5:
                seen.add((operator.overloadpacket.__name__, args[0].dtype))
            return operator(*args, **kwargs or {})

    with Convolutions():
        _gradients(load_recipe("swin-moe"), backbones, torch.bfloat16)
    assert seen == {("convolution", torch.float32), ("convolution_backward", torch.float32)}
