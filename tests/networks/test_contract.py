"""What the network of every recipe has to do. Without bf16 instructions a CPU emulates them, so all run everywhere."""

from importlib.resources import files

import pytest
import torch
import transformers
from networks.specs import spec_of
from torch.utils._python_dispatch import TorchDispatchMode

from graftseg import Model
from graftseg.config.recipe_files import load_recipe
from graftseg.config.sources import ModelSource
from graftseg.networks import lora
from graftseg.networks.backbones.checkpoints import fetch
from graftseg.networks.backbones.swin import SwinTransformer
from graftseg.networks.building import build_network
from graftseg.networks.contract import STRIDE, Decoder, InputShape, patch_coordinates
from graftseg.networks.decoders import DECODERS, input_shape
from graftseg.runtime.devices import Compute
from graftseg.training.losses.segmentation import segmentation_loss

RECIPES = sorted(file.stem for file in (files("graftseg.config") / "recipes").iterdir())
CPU = Compute(torch.device("cpu"), torch.float32, 1)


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


def _network(recipe, backbones, channels=1):
    """Build the recipe's network on a small backbone, with LoRA updates that are not zero."""
    torch.manual_seed(0)
    is_slab, text = input_shape(recipe).is_slab, torch.randn(5) if recipe.gate else None
    spec = spec_of(recipe, backbones["swin" if is_slab else "vit"], [], channels, 4 if is_slab else 1, text=text)
    network = build_network(spec)
    for _, layer in lora.layers(network):
        torch.nn.init.normal_(layer.up, std=0.05)
    return network


def _inputs(network, rows, columns):
    images = torch.randn(2, network.spec.plan.preprocessing.planes, rows * STRIDE, columns * STRIDE)
    return images, patch_coordinates(rows, columns).expand(2, -1, -1, -1)


@pytest.mark.parametrize("name", RECIPES)
def test_logits_and_features_have_the_declared_shapes(name, backbones):
    recipe = load_recipe(name)
    network, depth = _network(recipe, backbones, channels=2), [4] * input_shape(recipe).is_slab
    logits, features = network.logits_and_features(*_inputs(network, 3, 5))
    assert logits.shape == (2, 2, *depth, 48, 80) and logits.dtype == torch.float32
    assert features.shape == (2, recipe.decoder.widths[0], *depth, 24, 40)


@pytest.mark.parametrize("name", RECIPES)
def test_stored_weights_predict_as_the_trained_network_did(name, backbones):
    trained = _network(load_recipe(name), backbones)
    inputs = _inputs(trained, 2, 3)
    trained(*inputs)  # moves the batch norms' statistics
    stored = build_network(trained.spec, torch.Generator().manual_seed(1)).frozen(trained.own_weights(), CPU)
    torch.testing.assert_close(stored(*inputs), trained.eval()(*inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", RECIPES)
def test_an_expert_stores_all_that_is_trained_and_none_of_the_backbone(name, backbones):
    network = _network(load_recipe(name), backbones)
    trained = {key for key, weight in network.named_parameters() if weight.requires_grad}
    assert trained <= network.own_weights().keys()
    assert not {f"backbone.{key}" for key in network.spec.pretrained.weights} & (trained | network.own_weights().keys())


@pytest.mark.parametrize("name", RECIPES)
def test_the_seed_alone_decides_the_first_weights(name, backbones):
    spec, state = _network(load_recipe(name), backbones).spec, torch.get_rng_state()
    first, again, other = (build_network(spec, torch.Generator().manual_seed(seed)).own_weights() for seed in (3, 3, 4))
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(first, again, atol=0, rtol=0)
    assert not torch.equal(first["decoder.head.weight"], other["decoder.head.weight"])


class Tiny3d(Decoder):
    """A new 3D network, written as it would be in a file of its own."""

    encoder = SwinTransformer
    input_shape = InputShape(slab_slices=2)

    def __init__(self, spec, encoder_widths):
        super().__init__()
        width = spec.recipe.decoder.widths[0]
        self.stem = torch.nn.Conv3d(1, width, (1, 2, 2), (1, 2, 2))
        self.context = torch.nn.Linear(encoder_widths[-1], width)
        self.head = torch.nn.Conv3d(width, spec.heads, 1)

    def forward(self, images, maps):
        return self.stem(images[:, None]) + self.context(maps[-1].mean((2, 3, 4)))[..., None, None, None]

    def classify(self, features):
        return torch.nn.functional.interpolate(self.head(features), scale_factor=(1, 2, 2))


def test_the_plan_the_sampler_and_the_sliding_window_follow_a_new_network(hearts, heart_scan, tmp_path, monkeypatch):
    monkeypatch.setitem(DECODERS, "tiny3d", Tiny3d)
    config = transformers.SwinConfig(embed_dim=8, depths=[1, 1, 1, 1], num_heads=[1, 2, 4, 8])
    transformers.SwinModel(config).save_pretrained(tmp_path / "swin")
    settings = {"decoder.kind": "tiny3d", "gate": None, "backbone.name": str(tmp_path / "swin")}
    model = Model(tmp_path / "model", device="cpu", quiet=True)
    preprocessing = model.learn(hearts, name="heart", steps=2, recipe="swin-moe", settings=settings).plan.preprocessing
    assert preprocessing.slab and len(preprocessing.context_mm) == 2
    probability = model.predict(heart_scan, probabilities=True).probability("myocardium")
    assert probability.shape == (64, 64, 3) and probability.max((0, 1)).all()


def _gradients(recipe, backbones, dtype):
    """Return the gradients of one step, by the name of each trained weight."""
    network, compute = _network(recipe, backbones), Compute(torch.device("cpu"), dtype, 1)
    slices = network.spec.plan.preprocessing.planes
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
