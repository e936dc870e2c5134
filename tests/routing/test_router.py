import shutil
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
from PIL import Image
from variants import HEART, derive

from graftseg import GraftsegError, Model
from graftseg.demo.phantoms import write_hearts
from graftseg.scans import Scan
from graftseg.scans.modality import is_hounsfield
from graftseg.store.folder import Snapshot
from graftseg.store.writing import writing


def _widen(model):
    """Make the model's first expert accept nearly anything, as one of two scans could in release 0.4.0."""
    with writing(model.folder) as writer:
        first, *others = writer.model.experts
        writer.keep_only([first.replace(acceptance=first.acceptance.replace(threshold=1.9)), *others])


def _inverted(image, labels):
    return image.max() - image, labels


def test_another_kind_of_colour_image_is_refused_and_then_gets_a_family_of_its_own(clinic, new_moles, tmp_path):
    rng, (y, x) = np.random.default_rng(0), np.indices((64, 80))
    for number in range(8):  # pink folds, with a round bump on them
        bump = np.hypot(y - rng.uniform(20, 44), x - rng.uniform(20, 60)) < 10
        folds = np.sin(np.hypot(y - rng.uniform(0, 64), x - rng.uniform(0, 80)) / 2) * ~bump
        image = (0.7 + 0.3 * folds[..., None]) * [230, 130, 120] + rng.normal(0, 4, (64, 80, 3))
        for folder, array in (("images", image.clip(0, 255).astype(np.uint8)), ("masks", bump)):
            (tmp_path / "bumps" / folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(array).save(tmp_path / "bumps" / folder / f"{number}.png")
    model = Model(shutil.copytree(clinic.folder, tmp_path / "m"), quiet=True)
    bumps, moles = (sorted(each.glob("images/*")) for each in (tmp_path / "bumps", new_moles))
    before = [model.predict(scan).mask for scan in moles]
    assert {model.predict(scan).status for scan in bumps} == {"unrecognized"}
    assert model.learn(tmp_path / "bumps", name="bump", steps=1).family == "bump"
    assert {model.predict(scan).experts for scan in bumps} == {("bump",)}
    assert np.array_equal(before, [model.predict(scan).mask for scan in moles])


def test_experts_route_alike_whatever_was_learned_before_them(clinic, moles, hearts, tmp_path):
    first, imported = Model(tmp_path / "first", quiet=True), Model(tmp_path / "imported", quiet=True)
    first.learn(moles, name="mole", steps=1)
    first.export("mole", tmp_path / "mole.graft")
    imported.import_expert(tmp_path / "mole.graft")
    usual = {expert.name: expert.acceptance for expert in Snapshot.open(clinic.folder).experts}
    for model in (first, imported):
        for expert in (model.learn(hearts, name="heart", steps=1), model.learn(moles, replaces="mole", steps=1)):
            expected = usual[expert.family]
            assert expert.acceptance.encoder.architecture == expected.encoder.architecture
            assert expert.acceptance.threshold == pytest.approx(expected.threshold, rel=0.01)


def test_a_family_that_merely_let_a_kind_through_yields_it_and_keeps_its_own(model, cts, new_hearts, tmp_path):
    _widen(model)
    ct = write_hearts(tmp_path / "new", 1, 9, 64, 3, ct=True) / "imagesTr" / "heart_900_0000.nii.gz"
    hearts = sorted(new_hearts.glob("imagesTr/*"))
    before = [model.predict(scan).mask for scan in hearts]
    assert model.predict(ct).experts == ("heart",)
    assert model.learn(cts, name="ct", steps=1).family == "ct"
    assert model.predict(ct).experts == ("ct",)
    assert np.array_equal(before, [model.predict(scan).mask for scan in hearts])


def test_the_recipe_scales_the_accepted_distance(heart_model, hearts, tmp_path):
    (usual,) = Snapshot.open(heart_model.folder).experts
    wide = Model(tmp_path / "m", quiet=True).learn(hearts, name="heart", steps=1, settings={"distance_scale": 2})
    assert wide.acceptance.threshold == pytest.approx(2 * usual.acceptance.threshold, rel=0.01)


def test_a_new_family_is_narrowed_until_it_takes_no_earlier_scan(model, new_hearts, heart_scan, monkeypatch):
    before = model.predict(heart_scan)
    # A second family of the same kind, which knows the earlier family's scans better than that does itself.
    monkeypatch.setattr("graftseg.routing.placement._alike_family", lambda *_: None)
    rival = model.learn(write_hearts(model.folder.with_name("same"), 10, 1, 64, 3), name="rival", steps=1)
    after = model.predict(heart_scan)
    assert rival.family == "rival" and rival.acceptance.margin > 1 and after.distances["rival"] <= 1
    assert after.experts == ("heart",) and np.array_equal(before.mask, after.mask)


def test_an_imported_family_takes_no_scan_from_an_earlier_one(model, new_hearts, heart_scan, tmp_path):
    other = Model(tmp_path / "other", quiet=True)
    other.learn(new_hearts, name="theirs", steps=1)
    other.export("theirs", tmp_path / "theirs.graft")
    model.import_expert(tmp_path / "theirs.graft")
    result = model.predict(heart_scan)
    assert result.distances["theirs"] < result.distances["heart"] and result.experts == ("heart",)


def test_a_replacement_from_a_few_like_scans_succeeds_its_expert_on_all(model, hearts, new_hearts, capsys):
    second = Model(model.folder).learn(new_hearts, replaces="heart", steps=1)
    assert second.name == "heart-2" and "takes over from it on all scans" in capsys.readouterr().err
    assert {model.predict(scan).experts for scan in hearts.glob("imagesTr/*")} == {("heart-2",)}
    third = model.learn(hearts, replaces="heart", steps=1)
    assert (third.name, third.replaces) == ("heart-3", "heart-2")
    model.forget("heart-3")
    model.forget("heart-2")
    assert model.predict(next(hearts.glob("imagesTr/*"))).experts == ("heart",)
    with pytest.raises(GraftsegError, match="--name"):
        model.learn(hearts, steps=1)


def test_a_successor_leaves_another_hospitals_scans_to_their_expert(model, hearts, heart_scan, tmp_path):
    theirs = derive(hearts, tmp_path / "theirs", HEART, _inverted)
    assert not model.learn(theirs, name="other", replaces="heart", steps=1).succeeds
    assert model.learn(hearts, replaces="heart", steps=1).replaces == "heart"
    assert model.predict(heart_scan).experts == ("heart-2",)
    assert model.predict(next(theirs.glob("imagesTr/*"))).experts == ("other",)


@pytest.mark.parametrize(
    "change", [lambda hu: (hu + 1000) / 1400, lambda hu: hu + 1024, lambda hu: np.where(hu < -990, -2000, hu + 1024)]
)
def test_a_ct_that_is_not_in_hounsfield_units_is_told_so(cts, tmp_path, change):
    model, image = Model(tmp_path / "m", quiet=True), nib.load(cts / "imagesTr" / "heart_500_0000.nii.gz")
    model.learn(cts, name="ct", steps=1)
    result = model.predict(change(image.get_fdata()), affine=image.affine)
    assert result.status == "unrecognized" and "not Hounsfield units" in result.message


def test_the_header_decides_the_modality_where_the_values_mislead():
    def scan(low, high, modality):
        plain = Scan.from_array(np.linspace(low, high, 512).reshape(8, 8, 8), (1, 1, 1))
        return replace(plain, native=replace(plain.native, modality=modality))

    assert is_hounsfield(scan(-200, 200, None)) and not is_hounsfield(scan(-200, 200, "MR"))
    assert is_hounsfield(scan(-10, 90, "CT")) and not is_hounsfield(scan(-10, 90, None))
