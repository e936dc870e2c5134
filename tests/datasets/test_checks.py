import json
import threading

import numpy as np
import pytest
from scans.builders import AFFINE, SHAPE, blocks, disc, noise, ramp, save_2d_image, save_nifti

from graftseg.datasets import check, open_dataset, survey
from graftseg.runtime.errors import DataError


def add(root, name, image=None, mask=None, affine=AFFINE):
    save_nifti(root / f"labels/{name}.nii.gz", blocks(1) if mask is None else mask, affine)
    return save_nifti(root / f"images/{name}.nii.gz", ramp() if image is None else image, affine)


def test_a_survey_describes_the_set_and_visits_each_case_in_order(tmp_path):
    add(tmp_path, "p1_scan1", mask=blocks(1, 2))
    add(tmp_path, "p1_scan2", ramp(6, 5, 2), blocks(1)[..., :2])
    add(tmp_path, "p2_scan1", mask=blocks(), affine=np.diag([1.0, 1, 5, 1]))
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": {"liver": 1, "tumour": 2, "cyst": 3}}))
    seen = []
    found = survey(open_dataset(tmp_path), lambda case, *_: seen.append((case.name, threading.get_ident())))
    assert seen == [(name, threading.get_ident()) for name in ("p1_scan1", "p1_scan2", "p2_scan1")]
    assert (found.problems, found.case_count, found.patient_count, found.channels) == ((), 3, 2, 1)
    assert found.shape_range == ((2, 5, 6), (4, 5, 6))
    assert found.spacing_range_mm == ((3, 1, 1), (5, 2, 1.5))
    assert found.cases_per_structure == (2, 1, 0)
    assert "cyst" in found.notes[0] and "p2_scan1" in found.notes[1]


def test_every_problem_is_listed_at_once_and_only_once(tmp_path):
    for name in ("a_good", "b_good"):
        add(tmp_path, name)
    save_nifti(tmp_path / "images/no_mask_here.nii.gz", ramp())
    save_nifti(tmp_path / "labels/orphan.nii.gz", blocks(1))
    save_nifti(add(tmp_path, "twin").with_suffix(""), ramp())
    add(tmp_path, "truncated").write_bytes(b"\x1f\x8b")
    add(tmp_path, "swapped", mask=noise(*SHAPE))
    add(tmp_path, "channels", ramp(*SHAPE, 2))
    add(tmp_path, "other").rename(tmp_path / "images/other.mgz")
    save_2d_image(tmp_path / "images/flat.png", noise(48, 64))
    save_2d_image(tmp_path / "labels/flat.png", disc().astype(np.uint8))
    visited = []
    problems = check(tmp_path, visit=lambda case, *_: visited.append(case.name)).problems
    causes = {
        "no_mask_here": "no mask",
        "orphan": "no image",
        "twin": "same stem",
        "truncated": "truncated or damaged",
        "swapped": "an image",
        "channels": "2 channels",
        "other": "MGH",
        "flat": "colour 2D image",
    }
    assert len(problems) == len(causes) and visited == ["a_good", "b_good"]
    for name, cause in causes.items():
        assert any(f"/{name}." in problem and cause in problem for problem in problems), name


def test_opening_lists_all_layout_problems_and_decodes_no_image(tmp_path):
    add(tmp_path, "a").write_text("not an image")
    assert len(open_dataset(tmp_path).cases) == 1
    for name in ("images/b", "images/c_0001", "labels/c", "labels/d"):
        save_nifti(tmp_path / f"{name}.nii", blocks(1))
    with pytest.raises(DataError, match=r"(?s)no mask.*channel _0000.*no image"):
        open_dataset(tmp_path)


def test_grey_and_colour_2d_images_of_any_size_are_one_set(tmp_path):
    for name, image in (("a", noise(48, 64)), ("b", noise(40, 50, 3))):
        save_2d_image(tmp_path / f"{name}.png", image)
        save_2d_image(tmp_path / f"{name}_mask.png", disc()[: len(image), : image.shape[1]])
    found = check(tmp_path)
    assert (found.problems, found.channels, found.is_2d, found.spacing_range_mm) == ((), 3, True, None)


def test_a_missing_declared_channel_is_a_problem(tmp_path):
    add(tmp_path, "a")
    (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": {"0": "CT", "1": "PET"}}))
    [problem] = check(tmp_path).problems
    assert "declares 2 (CT, PET)" in problem


@pytest.mark.parametrize("labels", [{}, {"liver": 1}])
def test_a_set_with_nothing_labelled_is_a_problem(tmp_path, labels):
    add(tmp_path, "a", mask=blocks())
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": labels}))
    [problem] = check(tmp_path).problems
    assert "no mask has a labelled voxel" in problem


def test_check_reports_what_is_no_data_set_without_raising(tmp_path):
    assert "no such file" in check(tmp_path / "gone").problems[0]
    assert "0 images and 0 masks" in check(tmp_path).problems[0]
    assert "not a data set" in check(add(tmp_path, "a")).problems[0]


def test_a_survey_reads_only_a_few_cases_ahead(tmp_path):
    images = [add(tmp_path, f"case{number}") for number in range(6)]
    found = survey(open_dataset(tmp_path), lambda *_: images[-1].unlink(missing_ok=True), threads=2)
    assert found.case_count == 5


def test_a_survey_ends_once_the_caller_has_enough(tmp_path):
    for number in range(6):
        add(tmp_path, f"case{number}", mask=blocks(number // 5))
    seen = []
    found = survey(open_dataset(tmp_path), lambda case, *_: seen.append(case), enough=lambda: len(seen) == 2)
    assert (len(seen), found.case_count, found.problems) == (2, 2, ())
