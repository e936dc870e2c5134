import pytest
import torch
import transformers

from graftseg import GraftsegError
from graftseg.config.recipe_files import load_recipe
from graftseg.config.sources import ModelSource
from graftseg.networks.backbones.checkpoints import fetch
from graftseg.networks.backbones.vit import VisionTransformer
from graftseg.networks.contract import patch_coordinates


def _ours(source, images):
    backbone = VisionTransformer(fetch(source))
    shape = backbone.architecture
    coordinates = patch_coordinates(*(side // shape.patch_px for side in images.shape[2:])).expand(
        len(images), -1, -1, -1
    )
    return backbone, backbone(images, coordinates, [shape.blocks])[0]


@pytest.mark.parametrize(("recipe", "side"), [("default", 518), ("setr-moe", 224)])
@torch.no_grad()
def test_backbones_match_transformers_on_the_real_weights(recipe, side):
    source = load_recipe(recipe).backbone.replace(blocks=None)
    images = torch.randn(1, 3, side, side, generator=torch.Generator().manual_seed(0))
    backbone, tokens = _ours(source, images)
    oracle = transformers.AutoModel.from_pretrained(source.name, revision=source.revision)
    torch.testing.assert_close(backbone.output_norm(tokens), oracle(images).last_hidden_state, atol=2e-3, rtol=1e-3)


@pytest.fixture
def clip(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.CLIPConfig(text_config=sizes, vision_config=sizes | {"image_size": 32, "patch_size": 8})
    model = transformers.CLIPModel(config).eval()
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    model.save_pretrained(tmp_path)
    return model


@torch.no_grad()
def test_a_clip_image_encoder_matches_transformers(clip, tmp_path):
    images = torch.randn(2, 3, 32, 32)
    backbone, tokens = _ours(ModelSource(name=str(tmp_path)), images)
    torch.testing.assert_close(backbone.output_norm(tokens[:, 0]), clip.vision_model(images).pooler_output)


def test_the_papers_router_works_with_clip(clip, tmp_path, moles):
    from graftseg import Model

    (tmp_path / "mine.toml").write_text('[router]\nmethod = "nearest"\nsupports = 8\nencoder = { name = "." }')
    model = Model(tmp_path / "model", quiet=True)
    expert = model.learn(moles, name="mole", steps=1, recipe=tmp_path / "mine.toml")
    assert expert.acceptance.encoder.architecture.quick_gelu
    assert str(tmp_path) not in expert.model_dump_json()
    (tmp_path / "model.safetensors").unlink()
    assert Model(model.folder).predict(next((moles / "images").iterdir())).experts == ("mole",)


def test_unusable_backbones_are_named(clip, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(GraftsegError, match="not a readable backbone"):
        fetch(ModelSource(name=str(tmp_path)))
    (tmp_path / "config.json").write_text('{"model_type": "resnet"}')
    with pytest.raises(GraftsegError, match="'resnet' model cannot be a backbone"):
        fetch(ModelSource(name=str(tmp_path)))
