"""`--format masks`: a binary mask for each structure."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest
from PIL import Image
from variants import derive, voxels

from graftseg import GraftsegError, Model, evaluate_masks
from graftseg.metrics import dice
from graftseg.outputs.files import file_stems


def test_each_structure_gets_a_binary_mask_on_the_scans_grid(heart_model, heart_scan, tmp_path):
    (outcome,) = heart_model.predict_files(heart_scan, tmp_path, format="masks")
    result = heart_model.predict(heart_scan)
    assert outcome.output == "heart_200"
    assert json.loads((tmp_path / "manifest.json").read_text())["cases"][0]["masks"] == {
        name: f"heart_200/{name}.nii.gz" for name in result.labels.values()
    }
    for value, name in result.labels.items():
        assert np.array_equal(voxels(tmp_path / outcome.masks[name]), result.mask == value)
        assert np.array_equal(nib.load(tmp_path / outcome.masks[name]).affine, nib.load(heart_scan).affine)


def test_2d_images_and_series_get_masks_in_their_own_form(clinic, new_moles, heart_scan, tmp_path):
    image, image_2d = nib.load(heart_scan), next((new_moles / "images").iterdir())
    nib.save(nib.Nifti1Image(np.stack([voxels(heart_scan)] * 2, -1), image.affine), tmp_path / "cine.nii")
    cine, mole = clinic.predict_files([tmp_path / "cine.nii", image_2d], tmp_path / "out", format="masks")
    wall = clinic.predict(heart_scan).structure("myocardium")
    assert np.array_equal(voxels(tmp_path / "out" / cine.masks["myocardium"]), np.stack([wall] * 2, -1))
    assert np.array_equal(Image.open(tmp_path / "out" / mole.masks["mole"]), clinic.predict(image_2d).mask)


def test_masks_score_full_marks_against_themselves(heart_model, heart_scan, tmp_path):
    (outcome,) = heart_model.predict_files(heart_scan, tmp_path / "out", format="masks")
    case = tmp_path / "data" / outcome.output
    shutil.copytree(tmp_path / "out" / outcome.output, case / "segmentations")
    shutil.copy(heart_scan, case / "mri.nii.gz")
    assert evaluate_masks(tmp_path / "out", tmp_path / "data", quiet=True).dice == 100


def test_a_later_experts_overlap_is_lost_in_the_map_and_kept_in_its_mask(model, hearts, heart_scan, tmp_path):
    data = derive(hearts, tmp_path / "data", {"lv": 1}, lambda image, labels: (image, labels == 3))
    model.learn(data, name="lv", steps=30)
    (outcome,) = model.predict_files(heart_scan, tmp_path / "out", format="masks")
    own, kept = model.predict(heart_scan, expert="lv").mask > 0, voxels(tmp_path / "out" / outcome.masks["lv"])
    assert np.array_equal(kept, own) and (model.predict(heart_scan).mask == 4).sum() < 0.3 * own.sum()


def test_overlapping_structures_of_one_expert_are_both_whole(hearts, new_hearts, heart_scan, tmp_path):
    regions = {"right_with_wall": [1, 2], "left_with_wall": [2, 3]}
    model = Model(tmp_path / "model", quiet=True)
    model.learn(derive(hearts, tmp_path / "data", regions), name="sides", steps=70)
    result, labels = model.predict(heart_scan), voxels(new_hearts / "labelsTr" / "heart_200.nii.gz")
    for name, values in regions.items():
        assert dice(result.structure(name), np.isin(labels, values)) > 85
        assert result.structure(name)[labels == 2].mean() > 0.8
    assert model.evaluate(derive(new_hearts, tmp_path / "new", regions)).dice > 85


def test_a_second_run_leaves_no_stale_mask_and_overwrites_no_correction(heart_model, heart_scan, tmp_path):
    heart_model.predict_files(heart_scan, tmp_path, format="masks")
    heart_model.predict_files(heart_scan, tmp_path, format="masks", structures=["myocardium"])
    (only,) = (tmp_path / "heart_200").iterdir()
    only.write_bytes(b"corrected")
    assert heart_model.predict_files(heart_scan, tmp_path, format="masks")[0].is_edited
    assert (only.name, only.read_bytes()) == ("myocardium.nii.gz", b"corrected")


@pytest.mark.parametrize("name", ["...nii.gz", "manifest.json.nii.gz"])
def test_a_scans_name_never_leads_out_of_its_folder(name, heart_model, heart_scan, tmp_path):
    (outcome,) = heart_model.predict_files(shutil.copy(heart_scan, tmp_path / name), tmp_path / "out", format="masks")
    assert {(tmp_path / "out" / file).resolve().parents[1] for file in outcome.masks.values()} == {tmp_path / "out"}


def test_structures_names_become_distinct_plain_file_names():
    names = ["../../etc", "a/b", "A:B", "NUL", "..", "Lunge (ö)", "x" * 300]
    assert list(file_stems(names).values()) == ["etc", "a_b", "A_B_", "NUL_", "structure", "Lunge_ö", "x" * 48]


def test_an_unknown_format_is_refused(heart_model, heart_scan, tmp_path):
    with pytest.raises(GraftsegError, match="--format is 'stl'"):
        heart_model.predict_files(heart_scan, tmp_path / "out", format="stl")
