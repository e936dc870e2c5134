from dataclasses import replace
from pathlib import Path

import pytest
import torch
from networks.specs import spec_of

from graftseg.config.recipe_files import load_recipe
from graftseg.networks import lora
from graftseg.networks.cache import ModelCache
from graftseg.networks.contract import patch_coordinates
from graftseg.networks.cycle import Cycle
from graftseg.networks.segmenter import Segmenter, with_channel_mapping
from graftseg.runtime.devices import Compute
from graftseg.store.folder import Snapshot
from graftseg.training.losses.adversarial import discriminator_loss
from graftseg.training.objectives.cycle import CyclePrototypes
from graftseg.transforms.sampling import Batch

CPU = Compute(torch.device("cpu"), torch.float32, 1)
COORDINATES = patch_coordinates(2, 2).expand(2, -1, -1, -1)


@pytest.fixture
def spec():
    torch.manual_seed(0)
    model = Snapshot.open(Path(__file__).parents[1] / "fixtures" / "format-2" / "model")
    tiny = model.experts[0]
    return spec_of(tiny.recipe, ModelCache(model, CPU).pretrained(tiny.backbone), slices=3)


def trained(kind, spec):
    network = kind(spec)
    lora.attach(network, 2)
    with torch.no_grad():
        for weight in (weight for weight in network.parameters() if weight.requires_grad):
            weight += 0.1 * torch.randn_like(weight)
    return network


def test_a_stored_cycle_predicts_the_mean_of_both_generators(spec):
    network, images = trained(Cycle, spec).eval(), torch.randn(2, 3, 32, 32)
    direct = network.generate(images, COORDINATES)
    translated = network.source.generate(direct.translated, COORDINATES)
    assert not torch.allclose(direct.logits, translated.logits, atol=0.01)
    stored = trained(Cycle, spec).frozen(network.own_weights(), CPU)
    mean = (direct.logits.sigmoid() + translated.logits.sigmoid()) / 2
    torch.testing.assert_close(stored(images, COORDINATES).sigmoid(), mean, atol=1e-5, rtol=1e-4)
    assert not [name for name in network.own_weights() if "backbone" in name and not name.endswith(("up", "down"))]


def test_one_step_reaches_every_weight_trains_the_discriminators_and_fills_both_dictionaries(spec):
    recipe = load_recipe("cycle-prototypes")
    adapting = spec.recipe.replace(adaptation=recipe.adaptation, schedule=recipe.schedule)
    network = trained(Cycle, replace(spec, recipe=adapting))

    def next_batch():
        return Batch(torch.randn(2, 3, 32, 32), COORDINATES, torch.rand(2, 2, 32, 32).round(), torch.ones(2, 2, 32, 32))

    objective = CyclePrototypes(network, recipe.objective, CPU, next_batch, next_batch)
    before = [judge[0].weight.clone() for judge in objective.discriminators]
    objective.loss(0.5).backward()
    assert all(weight.grad.any() for weight in network.parameters() if weight.requires_grad)
    assert not any(torch.equal(old, new[0].weight) for old, new in zip(before, objective.discriminators, strict=True))
    assert all(weight.grad is None for weight in objective.discriminators.parameters())
    assert [int(each.dictionary.entries[0].any(1).sum()) for each in (objective.b_s, objective.b_t)] == [2, 2]


def test_discriminators_use_least_squares():
    assert discriminator_loss(torch.tensor([1.0, 3.0]), torch.tensor([0.0, -1.0])) == (2 + 0.5) / 2


def test_weights_with_a_channel_mapping_read_other_channels_as_their_mixture(spec):
    network, mixing, images = trained(Segmenter, spec), torch.tensor([[0.7, -0.4]]), torch.randn(2, 2, 3, 32, 32)
    wider = trained(Segmenter, spec_of(spec.recipe, spec.pretrained, channels=2, slices=3)).frozen(
        with_channel_mapping(network.own_weights(), mixing), CPU
    )
    expected = network.eval()(0.7 * images[:, 0] - 0.4 * images[:, 1], COORDINATES)
    torch.testing.assert_close(wider(images.flatten(1, 2), COORDINATES), expected, atol=1e-4, rtol=1e-4)
