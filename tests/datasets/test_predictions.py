import os

import numpy as np
import pytest
from scans.builders import ORIENTATIONS, blocks, disc, inside, noise, ramp, save_2d_image, save_nifti

from graftseg.datasets import open_dataset, read_prediction
from graftseg.runtime.errors import DataError


def prediction(root):
    dataset = open_dataset(root / "data")
    case = dataset.cases[0]
    return read_prediction(dataset, case, dataset.load(case)[0], root / "out")


@pytest.fixture
def volumes(tmp_path):
    save_nifti(tmp_path / "data/imagesTr/case_1_0000.nii", ramp())
    save_nifti(tmp_path / "data/labelsTr/case_1.nii", blocks(1))
    save_nifti(tmp_path / "out/case_11.nii", blocks(5))
    return tmp_path


@pytest.mark.parametrize("name", ["case_1", "CASE_1_pred", "case_1_0000", "case_1/seg", "case_1/case_1_seg"])
def test_a_prediction_is_found_aligned_and_keeps_undeclared_values(volumes, name):
    save_nifti(volumes / f"out/{name}.nii.gz", blocks(1, 9), orientation=ORIENTATIONS[17])
    assert np.array_equal(prediction(volumes), inside(blocks(1, 9)))


def test_no_prediction_or_two_are_refused(volumes):
    with pytest.raises(DataError, match="no mask for case_1"):
        prediction(volumes)
    for name in ("case_1", "case_1_mask"):
        save_nifti(volumes / f"out/{name}.nii", blocks(1))
    with pytest.raises(DataError, match="Keep one"):
        prediction(volumes)


@pytest.mark.parametrize(("name", "value"), [("a.png", 1), ("a.png", 255), ("a_mask.jpg", 255)])
def test_a_binary_prediction_is_decoded_as_the_sets_own_masks_are(tmp_path, name, value):
    save_2d_image(tmp_path / "data/a.png", noise(48, 64))
    save_2d_image(tmp_path / "data/a_mask.png", disc())
    save_2d_image(tmp_path / "out" / name, disc(9) * np.uint8(value))
    assert np.array_equal(prediction(tmp_path)[0], disc(9))


def test_a_set_with_a_mask_per_structure_takes_predictions_in_that_form(tmp_path):
    save_nifti(tmp_path / "data/s1/ct.nii", ramp())
    for name in ("data/s1/liver", "data/s1/spleen", "out/s1/Spleen", "out/s1/aorta", "out/s11/liver"):
        save_nifti(tmp_path / f"{name}.nii", blocks(1))
    assert np.array_equal(prediction(tmp_path), inside(blocks(2)))


@pytest.mark.parametrize("name", ["previews/case_1", "probabilities/case_1", "probabilities/case_1/seg"])
def test_previews_and_probabilities_are_never_taken_for_masks(volumes, name):
    save_nifti(volumes / f"out/{name}.nii", blocks(7))
    with pytest.raises(DataError, match="no mask for case_1"):
        prediction(volumes)
    save_nifti(volumes / "out/case_1.nii", blocks(1))
    assert np.array_equal(prediction(volumes), inside(blocks(1)))


def test_the_folder_is_listed_once_for_all_cases(tmp_path, monkeypatch):
    for radius in (5, 7, 9):
        save_2d_image(tmp_path / f"data/{radius}.png", noise(48, 64))
        save_2d_image(tmp_path / f"data/{radius}_mask.png", disc())
        save_2d_image(tmp_path / f"out/{radius}.png", disc(radius))
    dataset, listed, scandir = open_dataset(tmp_path / "data"), [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: listed.append(folder) or scandir(folder))
    for case in dataset.cases:
        mask = read_prediction(dataset, case, dataset.load(case)[0], tmp_path / "out")
        assert np.array_equal(mask[0], disc(int(case.name)))
    assert listed == [tmp_path / "out"]
