import pytest

from graftseg import GraftsegError
from graftseg.config.recipe_files import load_recipe


def test_the_papers_recipe_has_the_papers_settings():
    recipe = load_recipe("setr-moe")
    assert recipe.schedule.model_dump() == {
        "optimizer": "adamw",
        "learning_rate": 1e-3,
        "update_rate": 1e-3,
        "weight_decay": 1e-6,
        "warmup": 0.1,
        "decay": "cosine",
        "batch": 16,
        "momentum": 0.9,
        "gradient_clip": 1.0,
    }
    assert (recipe.backbone.blocks, recipe.updates.rank, recipe.router.supports) == (None, 8, 8)
    assert "clip" in recipe.router.encoder.name


def test_a_users_file_says_only_what_differs(tmp_path):
    (tmp_path / "mine.toml").write_text("\ufeff[backbone]\r\nblocks = 6\r\n", encoding="utf-8")
    default, mine = load_recipe("default"), load_recipe(tmp_path / "mine.toml")
    backbone = default.backbone.replace(blocks=6)
    assert mine == default.replace(name="mine", backbone=backbone)


def test_a_folder_is_found_beside_the_recipe_and_inherits_no_revision(tmp_path):
    (tmp_path / "vit").mkdir()
    (tmp_path / "mine.toml").write_text('[backbone]\nname = "vit"')
    backbone = load_recipe(tmp_path / "mine.toml").backbone
    assert (backbone.name, backbone.revision, backbone.blocks) == (str(tmp_path / "vit"), None, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[updates]\nrnak = 4", "updates.rnak"),
        ("[updates]\nrank = 0", "updates.rank"),
        ("[objective]\ndice = 0\ncross_entropy = 0", "nothing would be learned"),
        ('[backbone]\nname = "some/model"', "add its 40-digit revision"),
        ('base = "best"', "Choose from: cycle-prototypes, default"),
        ("rank == 4", "line 1"),
    ],
)
def test_a_faulty_recipe_is_refused_with_the_place_of_the_fault(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(GraftsegError, match=message):
        load_recipe(tmp_path / "mine.toml")
