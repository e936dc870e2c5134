import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from variants import voxels, write_livers

from graftseg import Model


def test_the_stored_validation_dice_is_what_evaluate_gives(tmp_path):
    """Each structure has its own mask, and the liver's includes the tumours."""
    livers, data = write_livers(tmp_path / "livers", 10, seed=0), tmp_path / "data"
    for file in (livers / "labelsTr").iterdir():
        name, labels = file.name.removesuffix(".nii.gz"), voxels(file)
        (data / name / "segmentations").mkdir(parents=True)
        shutil.copy(livers / "imagesTr" / f"{name}_0000.nii.gz", data / name / "ct.nii.gz")
        for structure, mask in (("liver", labels > 0), ("tumour", labels == 2)):
            image = nib.Nifti1Image(mask.astype(np.uint8), nib.load(file).affine)
            nib.save(image, data / name / "segmentations" / f"{structure}.nii.gz")
    names = [f"liver_{number:02d}" for number in range(10)]
    (data / "splits_final.json").write_text(json.dumps([{"train": names[2:], "val": names[1:2]}]))
    model = Model(shutil.copytree(Path(__file__).parents[1] / "fixtures/format-2/model", tmp_path / "m"), quiet=True)
    expert = model.learn(data, name="again", replaces="tumour", steps=1)
    scores = {s.structure: s.dice for s in model.evaluate(data, expert="again").scores if s.case == names[1]}
    assert expert.parents == {"tumour": "liver"} and scores["tumour"] > 30
    assert expert.training.validation_dice == pytest.approx(scores, abs=0.01)
