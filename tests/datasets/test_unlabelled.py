import numpy as np
import pytest
from forms import FORMS

from graftseg import DataError
from graftseg.datasets import find_unlabelled
from graftseg.scans import read_scan


def found(folder, *files):
    """The files are empty, so none of them can have been decoded."""
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return [
        [path.relative_to(folder).as_posix() for path in case.images]
        for case in find_unlabelled(folder, ["Left Kidney"])
    ]


@pytest.mark.parametrize(
    ("images", "others"),
    [
        (["a.nii.gz"], []),
        (["p1/p1.nii"], ["p1/left_kidney.nii"]),
        (["imagesTr/a_0000.nii.gz"], ["labelsTr/a.nii.gz", "imagesTs/b_0000.nii.gz"]),
        (["Images/a.png"], ["masks/a.png"]),
        (["a.jpg"], ["a_segmentation.png", "a_mask.png"]),
        (["s1/ct.nii.gz"], ["s1/segmentations/liver.nii.gz", "s1/spleen.nii.gz"]),
        (["images/a.png"], ["images/a_mask.png"]),
    ],
)
def test_masks_beside_the_images_are_passed_over(tmp_path, images, others):
    assert found(tmp_path, *images, *others) == [images]


@pytest.mark.parametrize("table", ["image;patient\na.png;7\n", "image,label,patient\na.png,gone.png,7\n"])
def test_a_list_needs_no_labels(tmp_path, table):
    (tmp_path / "a.png").touch()
    (tmp_path / "list.csv").write_text(table)
    (case,) = find_unlabelled(tmp_path / "list.csv", ())
    assert (case.images, case.labels, case.patient) == ((tmp_path / "a.png",), (), "7")


def test_numbered_files_are_channels_unless_they_could_be_scans(tmp_path):
    with pytest.raises(DataError, match="could be scans, or one scan's channels"):
        found(tmp_path, "a_0000.nii", "a_0001.nii")
    assert list(map(len, found(tmp_path, "b_0000.nii", "b_0001.nii"))) == [2, 2]


def test_a_folder_of_masks_alone_is_refused(tmp_path):
    with pytest.raises(DataError, match="no scan found"):
        found(tmp_path, "a_mask.png")


@pytest.mark.parametrize("form", FORMS)
def test_a_scan_in_any_form_is_one_case(tmp_path, form):
    values = np.arange(32 * 32 * 4, dtype=np.int16).reshape(32, 32, 4) % 200
    FORMS[form](values, np.diag([2.0, 2, 5, 1]), tmp_path / "a")
    (case,) = find_unlabelled(tmp_path, ())
    assert read_scan(case.images).pixels.shape == (1, 4, 32, 32)
