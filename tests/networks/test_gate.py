import socket
import ssl
import string
from pathlib import Path

import pytest
import torch
import transformers
from networks.specs import spec_of
from torch.nn import functional as F

from graftseg import GraftsegError
from graftseg.config.recipe_files import load_recipe
from graftseg.config.sources import ModelSource
from graftseg.networks import lora, text
from graftseg.networks.backbones.checkpoints import fetch
from graftseg.networks.contract import patch_coordinates
from graftseg.networks.segmenter import Segmenter

IMAGES = torch.randn(2, 1, 32, 48, generator=torch.Generator().manual_seed(0))
COORDINATES = patch_coordinates(2, 3).expand(2, -1, -1, -1)


@pytest.fixture(scope="module")
def experts():
    """Three gated experts with random updates, each a rival of those before."""
    torch.manual_seed(0)
    recipe, networks = load_recipe("default"), []
    pretrained = fetch(recipe.backbone)
    for _ in range(3):
        stack = [network.own_weights() for network in networks]
        networks.append(Segmenter(spec_of(recipe, pretrained, stack, text=torch.randn(5))).eval())
        lora.attach(networks[-1], 8)
        for _, layer in lora.layers(networks[-1]):
            torch.nn.init.normal_(layer.up, std=0.05)
    return networks


@torch.no_grad()
def test_each_token_gets_the_update_of_the_one_expert_with_the_highest_gate(experts):
    tokens, layer = torch.randn(30, 384), experts[-1].backbone.blocks[0].ffn_in
    found, winners = layer(tokens, experts[-1].gate(tokens)), set()
    for token, out in zip(tokens, found, strict=True):
        gates = [torch.sigmoid(token @ (e.gate.projections["384"] @ e.gate.text) / 384**0.5) for e in experts]
        winner = gates.index(max(gates))
        update = experts[winner].backbone.blocks[0].ffn_in
        expected = layer.weight @ token + layer.bias + update.up @ (update.down @ (gates[winner] * token))
        torch.testing.assert_close(out, expected)
        winners.add(winner)
    assert winners == {0, 1, 2}


def test_the_gate_learns_and_the_shared_input_does_not(experts):
    experts[1](IMAGES, COORDINATES).sum().backward()
    assert experts[1].gate.projections["384"].grad.any()
    assert experts[0].channel_projection.requires_grad and not experts[1].channel_projection.requires_grad


@pytest.fixture
def clip(tmp_path):
    """A small random CLIP that reads letter by letter."""
    torch.manual_seed(0)
    letters = [letter + end for end in ("", "</w>") for letter in string.ascii_lowercase + string.digits + ".:;"]
    vocabulary = {token: number for number, token in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    words = {"vocab_size": len(vocabulary), "bos_token_id": len(letters), "eos_token_id": len(letters) + 1}
    config = transformers.CLIPConfig(text_config=sizes | words, vision_config=sizes, projection_dim=24)
    model = transformers.CLIPModel(config).eval()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    return model, tokenizer, ModelSource(name=str(tmp_path))


@torch.no_grad()
def test_a_short_text_is_clips_own_text_embedding(clip):
    model, tokenizer, source = clip
    expected = model(**tokenizer("liver; spleen", return_tensors="pt"), pixel_values=torch.zeros(1, 3, 224, 224))
    torch.testing.assert_close(text.embed("liver; spleen", source), F.normalize(expected.text_embeds[0], dim=0))


def test_a_list_beyond_77_tokens_is_pooled_and_never_cut(clip):
    names = [f"structure_{number}" for number in range(20)]
    one, other = (text.embed(text.describe([*names, last]), clip[2]) for last in ("liver", "spleen"))
    assert one.shape == (24,) and not torch.allclose(one, other, atol=1e-4)


def test_a_missing_text_encoder_is_named(tmp_path):
    with pytest.raises(GraftsegError, match=r"could not load this text encoder.*\[gate\]"):
        text.embed("liver", ModelSource(name=str(tmp_path)))


def test_a_downloaded_text_encoder_needs_no_network(monkeypatch):
    source = load_recipe(Path(__file__).parents[2] / "benchmarks" / "default-minilm-gate.toml").gate.encoder
    first, attempts = text.embed("liver", source), []
    for owner, name in ((socket, "getaddrinfo"), (socket.socket, "send"), (ssl.SSLSocket, "send")):
        monkeypatch.setattr(owner, name, lambda *call, **_: attempts.append(call))
    assert torch.equal(text.embed("liver", source), first) and not attempts
