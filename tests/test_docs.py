"""The manual's examples run as they are written, but for a few steps in place of minutes."""

import inspect
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from variants import derive

import graftseg
from graftseg import Model
from graftseg.cli import main
from graftseg.config.recipe_files import load_recipe
from graftseg.store.folder import Snapshot

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def _blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.fixture
def workplace(tmp_path, monkeypatch, hearts, new_hearts, moles):
    folders = {"hearts": hearts, "new_hearts": new_hearts, "moles": moles, "inbox": new_hearts / "imagesTr"}
    for name, source in folders.items():
        shutil.copytree(source, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def _run(page, monkeypatch, skipped=0, steps=2):
    for line in "".join(_blocks(page, "sh")).splitlines()[skipped:]:
        monkeypatch.setattr(sys, "argv", shlex.split(line.replace("--minutes 5", f"--steps {steps}")))
        with pytest.raises(SystemExit) as stopped:
            main()
        assert stopped.value.code == 0, line


def test_the_guides_commands_succeed(workplace, monkeypatch):
    _run("guide.md", monkeypatch)
    assert len(list(workplace.glob("masks/*.nii.gz"))) == 3


def test_the_commands_that_grow_a_family_succeed(workplace, monkeypatch, hearts):
    derive(hearts, workplace / "left_hearts", {"myocardium": 1}, lambda image, labels: (image, labels == 2))
    derive(hearts, workplace / "right_hearts", {"right_ventricle": 1}, lambda image, labels: (image, labels == 1))
    shutil.copytree(hearts, workplace / "other_hearts")
    _run("families.md", monkeypatch)
    assert {path.name for path in workplace.glob("masks/*/*")} == {"myocardium.nii.gz", "right_ventricle.nii.gz"}


def test_the_commands_that_adapt_succeed(workplace, monkeypatch, heart_model, cts, capsys):
    for name, source in {"clinic": heart_model.folder, "cts": cts, "other_hearts": workplace / "new_hearts"}.items():
        shutil.copytree(source, workplace / name)
    _run("adapting.md", monkeypatch, skipped=1, steps=160)
    model, experts = Model("clinic"), Snapshot.open(Path("clinic")).experts[1:]
    assert model.experts == ["heart", "ct", "other"]
    assert re.findall(r"it is (plausible|doubtful)", capsys.readouterr().out) == [e.adaptation.verdict for e in experts]
    trusted = [
        each.dice
        for expert, data in zip(experts, ("cts", "other_hearts"), strict=True)
        for each in model.evaluate(data, expert=expert.name).structures
        if each.structure not in expert.adaptation.doubtful
    ]
    assert min(trusted) > 75


def test_the_commands_that_change_settings_succeed(workplace, monkeypatch):
    _run("settings.md", monkeypatch)
    assert Model("clinic").info()["experts"][0]["plan"]["view"]["pixel_mm"] == 4


def test_the_settings_page_lists_the_keys_as_they_are():
    assert runpy.run_path(ROOT / "docs" / "settings.py")["page"]() == (ROOT / "docs" / "settings.md").read_text()


def test_the_api_reference_gives_every_public_argument():
    page = (ROOT / "docs" / "api.md").read_text()
    methods = [each for name, each in vars(Model).items() if inspect.isfunction(each) and name[0] != "_"]
    for function in (Model, *methods, graftseg.check, graftseg.evaluate_masks):
        (section,) = re.findall(rf"^#+ `(?:\w+\.)?{function.__name__}`\n(.*?)(?=^#|\Z)", page, re.MULTILINE | re.DOTALL)
        assert not [
            name for name in inspect.signature(function).parameters if name != "self" and f"`{name}`" not in section
        ]


def test_the_commands_that_report_succeed(workplace, monkeypatch, heart_model):
    shutil.copytree(heart_model.folder, "clinic")
    _run("report.md", monkeypatch)
    assert len(list(workplace.glob("*.html"))) == 2


def test_the_python_examples_run(workplace, capsys):
    for block in (*_blocks("guide.md", "python"), *_blocks("metrics.md", "python")):
        exec(block.replace("minutes=5", "steps=2"), {})
    printed = capsys.readouterr().out
    assert "ok ('heart',)" in printed and "87.5 2.0" in printed


def test_the_example_recipes_load(tmp_path):
    (tmp_path / "dinov2-small").mkdir()
    for block in _blocks("recipes.md", "toml"):
        (tmp_path / "mine.toml").write_text(block)
        assert load_recipe(tmp_path / "mine.toml").replace(name="default") != load_recipe("default")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert not [target for target in targets if not (page.parent / target).exists()]
