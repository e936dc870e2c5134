import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from variants import HEART, derive, write_livers

from graftseg import DataError, GraftsegError, Model
from graftseg.config.recipe_files import load_recipe
from graftseg.demo.phantoms import write_hearts

FORMAT_2 = Path(__file__).parents[2] / "fixtures" / "format-2"


@pytest.fixture
def lenient(tmp_path):
    """Return a function that writes a recipe which stores an expert of any quality."""

    def write(base="default"):
        (tmp_path / "lenient.toml").write_text(f'base = "{base}"\n[adaptation]\nleast_quality = 0\n')
        return tmp_path / "lenient.toml"

    return write


def test_an_expert_alone_adapts_to_ct_never_reads_its_labels_and_changes_no_other_mask(
    model, cts, heart_scan, tmp_path
):
    target, new_cts = shutil.copytree(cts, tmp_path / "cts"), write_hearts(tmp_path / "new", 3, 6, 64, 3, ct=True)
    for labels in (target / "labelsTr").iterdir():
        labels.write_bytes(b"reading this would fail")
    before = model.predict(heart_scan)
    expert = model.adapt(from_expert="heart", target=target, name="ct", steps=50)
    assert (expert.family, expert.replaces, expert.adaptation.verdict) == ("ct", "heart", "plausible")
    assert list(expert.adaptation.estimates) == list(HEART)
    after, adapted = model.predict(heart_scan), model.evaluate(new_cts)
    assert after.experts == ("heart",) and np.array_equal(before.mask, after.mask)
    assert not adapted.failures and adapted.dice > max(80, model.evaluate(new_cts, expert="heart").dice + 10)


def test_an_inverted_target_in_the_second_of_two_channels_is_found(model, hearts, new_hearts, tmp_path):
    rng = np.random.default_rng(0)

    def change(image, labels):
        return np.stack([rng.random(image.shape, np.float32), image.max() - image], -1), labels

    target, test = (derive(data, tmp_path / data.name, HEART, change, "ab") for data in (hearts, new_hearts))
    model.adapt(from_expert="heart", target=target, name="other", steps=8)
    assert model.evaluate(test).dice > 70


def test_colour_images_adapt_to_grey_ones(moles, new_moles, tmp_path):
    target, test = (shutil.copytree(data, tmp_path / data.name) for data in (moles, new_moles))
    for path in (*target.glob("images/*"), *test.glob("images/*")):
        Image.open(path).convert("L").save(path)
    model = Model(tmp_path / "m", quiet=True)
    expert = model.adapt(source=moles, target=target, name="grey", steps=70, labels={1: "mole"})
    assert expert.plan.preprocessing.channels == 1 and [s.name for s in expert.structures] == ["mole"]
    assert model.evaluate(test).dice > 80


def test_an_adaptation_of_too_low_quality_is_not_stored(model, tmp_path, contents):
    before, livers = contents(model.folder), write_livers(tmp_path / "livers", 3, 0, side=16)
    with pytest.raises(GraftsegError, match="did not work, and nothing was stored"):
        model.adapt(from_expert="heart", target=livers, name="liver", steps=6)
    assert contents(model.folder) == before


def test_a_second_hospital_takes_over_within_the_family_and_steps_repeat(
    model, new_hearts, heart_scan, hearts, tmp_path
):
    with pytest.raises(GraftsegError, match="--replaces heart"):
        model.adapt(source=hearts, target=new_hearts, name="there", steps=2)
    twin = Model(shutil.copytree(model.folder, tmp_path / "twin"), quiet=True)
    first, again = (m.adapt(from_expert="heart", target=new_hearts, name="there", steps=2) for m in (model, twin))
    assert first.weights == again.weights and (first.family, first.adaptation.verdict) == ("heart", "plausible")
    assert model.predict(heart_scan).experts == ("there",)


def test_the_papers_recipe_is_stored_routed_and_built_on_like_any_expert(model, hearts, cts, lenient):
    scan = cts / "imagesTr" / "heart_500_0000.nii.gz"
    model.adapt(source=hearts, target=cts, name="ct", steps=1, recipe=lenient("cycle-prototypes"))
    assert Model(model.folder).predict(scan).experts == ("ct",)
    further = model.learn(cts, name="further", replaces="ct", steps=1)
    assert (further.recipe.adaptation, further.recipe.schedule.optimizer) == (None, "muon")
    assert model.predict(scan).experts == ("further",)


def test_an_expert_from_before_priors_adapts_with_its_auxiliary_label(tmp_path):
    model = Model(shutil.copytree(FORMAT_2 / "model", tmp_path / "model"), quiet=True)
    expert = model.adapt(from_expert="tumour", target=FORMAT_2 / "scans" / "liver.nii.gz", name="later", steps=2)
    assert expert.adaptation.estimates["tumour"].plausibility is None and expert.adaptation.verdict == "doubtful"
    assert [each.name for each in expert.auxiliaries] == ["liver"] and expert.parents == {"tumour": "liver"}
    assert model.predict(FORMAT_2 / "scans" / "liver.nii.gz", expert="later").status == "ok"


def test_the_validation_cases_of_the_sources_split_are_never_trained_on(hearts, cts, tmp_path, lenient):
    data, names = shutil.copytree(hearts, tmp_path / "data"), [f"heart_10{number}" for number in range(10)]
    (data / "splits_final.json").write_text(json.dumps([{"train": names[:7], "val": names[7:]}]))
    expert = Model(tmp_path / "m", quiet=True).adapt(source=data, target=cts, name="ct", steps=1, recipe=lenient())
    assert expert.training.cases == 7


def test_a_recipe_that_changes_one_reading_setting_keeps_the_targets_other_defaults(tmp_path):
    (tmp_path / "own.toml").write_text("[adaptation.reading]\nleast_cases = 2\n")
    own, default = (load_recipe(recipe).adaptation.reading for recipe in (tmp_path / "own.toml", "default"))
    assert own == default.replace(least_cases=2)


def test_every_bad_target_scan_is_listed(model, cts, tmp_path):
    target = shutil.copytree(cts / "imagesTr", tmp_path / "target")
    for number in (1, 4):
        (target / f"heart_50{number}_0000.nii.gz").write_bytes(b"cut short")
    with pytest.raises(DataError, match=r"(?s)(?=.*heart_501)(?=.*heart_504)"):
        model.adapt(from_expert="heart", target=target, name="ct", steps=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"from_expert": None}, "Give --source"),
        ({"source": "hearts"}, "not both"),
        ({"from_expert": "lung"}, "no expert 'lung'"),
        ({"name": "Heart"}, "already has an expert"),
        ({"labels": {1: "a"}}, "keep their names"),
        ({"recipe": "cycle-prototypes"}, "needs --source"),
        ({"replaces": "heart"}, "cannot join the family of 'heart'"),
        ({"settings": {"teacher.label_every": 0}}, "adaptation.teacher.label_every=0"),
        ({}, "of one kind"),
    ],
)
def test_bad_options_are_named_and_nothing_changes(model, moles, contents, options, message):
    before = contents(model.folder)
    with pytest.raises(GraftsegError, match=message):
        model.adapt(**{"from_expert": "heart", "target": moles, "name": "new", "steps": 1} | options)
    assert contents(model.folder) == before


def test_an_adapted_expert_that_joins_another_family_replaces_nothing(model, cts, lenient, tmp_path):
    model.learn(
        derive(cts, tmp_path / "walls", {"wall": 1}, lambda image, labels: (image, labels == 2)), name="wall", steps=1
    )
    expert = model.adapt(from_expert="heart", target=cts, name="ct", steps=1, recipe=lenient())
    assert (expert.family, expert.replaces, expert.adaptation.started_from) == ("wall", None, "heart")
