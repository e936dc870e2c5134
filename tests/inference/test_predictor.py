import json
import shutil

import nibabel as nib
import numpy as np
import pytest
from PIL import Image
from variants import derive, voxels

import graftseg
from graftseg import DataError, GraftsegError, Model, ModelError
from graftseg.inference.segmenting import LoadedExpert
from graftseg.metrics import dice


def test_a_mixed_folder_is_routed_and_one_bad_scan_stops_nothing(clinic, heart_scan, new_moles, tmp_path):
    inbox = tmp_path / "in"
    inbox.mkdir()
    (inbox / "a_broken.nii.gz").write_bytes(heart_scan.read_bytes()[:900])
    nib.save(nib.load(heart_scan), inbox / "b.nii")
    shutil.copy(new_moles / "images" / "mole_400.jpg", inbox / "c.jpg")
    Image.new("RGB", (64, 64), "blue").save(inbox / "d.png")
    clinic.predict_files(inbox, tmp_path / "out")
    cases = json.loads((tmp_path / "out" / "manifest.json").read_text())["cases"]
    assert [(case["status"], case["output"], case["experts"]) for case in cases] == [
        ("error", None, []),
        ("ok", "b.nii", ["heart"]),
        ("ok", "c.png", ["mole"]),
        ("unrecognized", None, []),
    ]
    assert cases[1]["labels"] == {"1": "right_ventricle", "2": "myocardium", "3": "left_ventricle"}
    assert "a_broken.nii.gz" in cases[0]["message"]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "b.nii",
        "c.png",
        "manifest.json",
        "volumes.csv",
    ]
    assert np.array_equal(nib.load(tmp_path / "out" / "b.nii").affine, nib.load(heart_scan).affine)
    assert np.array_equal(voxels(tmp_path / "out" / "b.nii"), clinic.predict(heart_scan).mask)
    photo = Image.open(tmp_path / "out" / "c.png")
    assert (photo.mode, photo.size, photo.getextrema()) == ("L", (80, 64), (0, 1))


def test_an_array_gives_the_mask_of_its_file(clinic, heart_scan, new_moles):
    assert np.array_equal(clinic.predict(voxels(heart_scan), (3.75, 3.75, 10)).mask, clinic.predict(heart_scan).mask)
    photo = new_moles / "images" / "mole_400.jpg"
    assert np.array_equal(clinic.predict(np.asarray(Image.open(photo))).mask, clinic.predict(photo).mask)


def test_axis_order_and_intensity_scale_do_not_change_the_mask(heart_model, heart_scan, tmp_path):
    image, expected = nib.load(heart_scan), heart_model.predict(heart_scan).mask
    nib.save(image.as_reoriented([[2, -1], [0, 1], [1, -1]]), tmp_path / "reoriented.nii")
    heart_model.predict(tmp_path / "reoriented.nii").save(tmp_path / "mask.nii")
    assert np.array_equal(nib.as_closest_canonical(nib.load(tmp_path / "mask.nii")).dataobj, expected)
    for factor in (1e-3, 1e3):
        assert (heart_model.predict(voxels(heart_scan) * factor, affine=image.affine).mask != expected).mean() < 1e-3


def test_a_finer_copy_gives_the_same_anatomy(clinic, heart_scan, new_moles):
    finer = voxels(heart_scan).repeat(3, 0).repeat(2, 1)
    mask, expected = clinic.predict(finer, (1.25, 1.875, 10)).mask, clinic.predict(heart_scan).mask
    assert dice(mask[1::3, ::2] == 3, expected == 3) > 90
    photo = Image.open(new_moles / "images" / "mole_400.jpg")
    large = clinic.predict(np.asarray(photo.resize((1200, 960)))).mask
    assert dice(large[7::15, 7::15] > 0, clinic.predict(np.asarray(photo)).mask > 0) > 96


def test_each_frame_of_a_series_is_segmented(heart_model, new_hearts):
    frames = [voxels(path) for path in sorted((new_hearts / "imagesTr").iterdir())]
    expected = [heart_model.predict(frame, (3.75, 3.75, 10)).mask for frame in frames]
    assert np.array_equal(heart_model.predict(np.stack(frames, -1), (3.75, 3.75, 10)).mask, np.stack(expected, -1))


def test_a_wrong_spacing_is_refused_before_it_fills_the_memory(heart_model, heart_scan):
    with pytest.raises(DataError, match="Check the spacing"):
        heart_model.predict(voxels(heart_scan), (3750, 3750, 10000), expert="heart")


def test_an_expert_that_cannot_read_the_scan_says_why(clinic, heart_scan):
    with pytest.raises(DataError, match="takes 2D images, not volumes"):
        clinic.predict(heart_scan, expert="mole")
    with pytest.raises(GraftsegError, match="No structure 'aorta'"):
        clinic.predict(heart_scan, structures=["aorta"])


def test_no_mask_overwrites_an_input_a_reference_or_the_model(model, new_hearts, tmp_path, contents):
    data = shutil.copytree(new_hearts, tmp_path / "data")
    before = contents(tmp_path)
    for inputs, out, message in (
        (data / "labelsTr", data / "labelsTr", "overwrite this input"),
        (data / "imagesTr", data / "labelsTr", "would be overwritten"),
        (data / "imagesTr", model.folder / "masks", "inside the model"),
    ):
        with pytest.raises(GraftsegError, match=message):
            model.predict_files(inputs, out)
    assert contents(tmp_path) == before


def test_predicting_again_does_not_take_earlier_masks_for_scans(heart_model, new_hearts, tmp_path):
    inbox = shutil.copytree(new_hearts / "imagesTr", tmp_path / "in")
    first = heart_model.predict_files(inbox, inbox / "masks")
    assert len(first) == 3 and heart_model.predict_files(inbox, inbox / "masks") == first


def test_an_output_folder_keeps_what_users_add_or_correct(heart_model, new_hearts, heart_scan, tmp_path):
    second, third = sorted((new_hearts / "imagesTr").iterdir())[1:]
    for scan in (heart_scan, second, heart_scan):
        heart_model.predict_files(scan, tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert [[case["output"] for case in manifest[key]] for key in ("cases", "earlier")] == [
        ["heart_200.nii.gz"],
        ["heart_201.nii.gz"],
    ]
    files = [tmp_path / "heart_201.nii.gz", tmp_path / "heart_202.nii.gz"]
    for file in files:
        file.write_bytes(b"the user's")
    assert heart_model.predict_files(second, tmp_path)[0].is_edited
    with pytest.raises(GraftsegError, match="would be overwritten"):
        heart_model.predict_files(third, tmp_path)
    assert {file.read_bytes() for file in files} == {b"the user's"}


def test_a_scan_that_now_fails_keeps_no_stale_mask(heart_model, heart_scan, tmp_path):
    scan = shutil.copy(heart_scan, tmp_path / "a.nii.gz")
    assert heart_model.predict_files(scan, tmp_path / "out")[0].output == "a.nii.gz"
    scan.write_bytes(b"")
    assert heart_model.predict_files(scan, tmp_path / "out")[0].status == "error"
    assert not (tmp_path / "out" / "a.nii.gz").exists()


def test_numbered_scans_stay_apart_and_channels_together_when_a_model_knows_both(model, hearts, new_hearts, tmp_path):
    (tmp_path / "in").mkdir()
    for number, path in enumerate(sorted((new_hearts / "imagesTr").iterdir())[:2]):
        shutil.copy(path, tmp_path / "in" / f"patient_{number:04d}.nii.gz")
    before = model.predict_files(tmp_path / "in", tmp_path / "out")
    two = derive(hearts, tmp_path / "two", {"wall": 1}, lambda i, v: (np.stack([i, v == 2], -1), v == 2), "ab")
    model.learn(two, name="two", steps=1)
    after = model.predict_files(tmp_path / "in", tmp_path / "out")
    assert len(before) == 2 and [each.sha256 for each in after] == [each.sha256 for each in before]
    assert [each.experts for each in model.predict_files(two / "imagesTr", tmp_path / "out")] == [("two",)] * 10


def test_a_scan_too_large_for_the_memory_is_one_error(heart_model, new_hearts, tmp_path, monkeypatch):
    monkeypatch.setattr(LoadedExpert, "segment", lambda *_: np.empty(2**60, np.uint8))
    outcomes = heart_model.predict_files(new_hearts / "imagesTr", tmp_path)
    assert [outcome.status for outcome in outcomes] == ["error"] * 3


def test_an_open_model_sees_experts_that_another_adds(model, moles, heart_scan):
    model.predict(heart_scan)
    Model(model.folder, quiet=True).learn(moles, name="mole", steps=1)
    assert model.predict(moles / "images" / "mole_300.jpg").experts == ("mole",)


@pytest.mark.parametrize("pattern", ["experts/*.json", "experts/*supports*", "backbones/*", "model.json"])
def test_a_damaged_file_is_named(model, heart_scan, pattern):
    (path,) = model.folder.glob(pattern)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ModelError, match=path.name):
        model.predict(heart_scan)


def test_a_newer_format_asks_for_an_upgrade(model):
    (model.folder / "model.json").write_text('{"format": 99}')
    with pytest.raises(ModelError, match="Upgrade graftseg"):
        model.info()


def test_stored_masks_score_as_the_model_does(clinic, new_hearts, tmp_path):
    renumbered = derive(
        new_hearts,
        tmp_path / "data",
        {"Left Ventricle": 1, "myocardium": 2},
        lambda i, v: (i, np.array([0, 0, 2, 1])[v]),
    )
    clinic.predict_files(new_hearts / "imagesTr", tmp_path / "out")
    direct = clinic.evaluate(renumbered)
    assert direct.dice > 75
    assert graftseg.evaluate_masks(tmp_path / "out", renumbered).scores == direct.scores


def test_another_tools_missing_mask_counts_as_zero(new_hearts, tmp_path):
    masks = shutil.copytree(new_hearts / "labelsTr", tmp_path / "masks")
    (masks / "heart_201.nii.gz").unlink()
    evaluation = graftseg.evaluate_masks(masks, new_hearts)
    assert (evaluation.dice, evaluation.hd95) == (pytest.approx(200 / 3), 0)
    assert list(evaluation.failures) == ["heart_201"]


def test_unnamed_labels_take_the_names_of_the_expert_that_serves_them(clinic, new_hearts, tmp_path):
    shutil.copytree(new_hearts / "labelsTr", tmp_path / "labels")
    (tmp_path / "images").mkdir()
    for path in (new_hearts / "imagesTr").iterdir():
        shutil.copy(path, tmp_path / "images" / path.name.replace("_0000", ""))
    assert clinic.evaluate(tmp_path).scores == clinic.evaluate(new_hearts).scores


def test_a_colour_keeps_its_meaning_in_a_folder_that_lacks_another(moles, tmp_path):
    colours = {"blue": (0, 0, 255), "red": (255, 0, 0)}

    def painted(*kept):
        folder = shutil.copytree(moles, tmp_path / "-".join(kept))
        for path in (folder / "masks").iterdir():
            mask = np.zeros((64, 80, 3), np.uint8)
            for name in kept:
                mask[10:30, slice(10, 30) if name == "blue" else slice(50, 70)] = colours[name]
            Image.fromarray(mask).save(path)
        return folder

    model = Model(tmp_path / "m", quiet=True)
    names = {s.data_colour: s.name for s in model.learn(painted("blue", "red"), name="m", steps=1).structures}
    for name, code in (("blue", "#0000ff"), ("red", "#ff0000")):
        assert [summary.structure for summary in model.evaluate(painted(name)).structures] == [names[code]]
