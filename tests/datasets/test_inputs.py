import pytest

from graftseg.datasets import find_inputs
from graftseg.runtime.errors import DataError


def inputs_of(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return find_inputs([root])


def test_folders_are_searched_in_order_and_junk_is_passed_over(tmp_path):
    found = inputs_of(tmp_path, "b.PNG", "a.1.nii.gz", "sub/c.jpg", "._b.png", "Thumbs.db", ".cache/d.png")
    assert [item.name for item in found] == ["a.1", "b", "c"]


def test_numbered_channels_are_one_input(tmp_path):
    found = inputs_of(tmp_path, "a_0001.nii.gz", "a_0000.nii.gz", "b_0000.nii.gz")
    assert [(item.name, [path.name[:6] for path in item.paths]) for item in found] == [
        ("a", ["a_0000", "a_0001"]),
        ("b", ["b_0000"]),
    ]
    assert [item.name for item in found[0].separately()] == ["a_0000", "a_0001"]


@pytest.mark.parametrize(
    "stems",
    [
        ["SKIN_0000000", "SKIN_0000001"],
        ["img_0001", "img_0002"],
        ["img_0000", "img_0150"],
        [f"img_{number:04d}" for number in range(58)],
        ["a_0000", "a_0001", "b_0000", "b_0001", "b_0002"],
    ],
)
def test_numbered_2d_images_are_not_channels(tmp_path, stems):
    assert [item.name for item in inputs_of(tmp_path, *(f"{stem}.png" for stem in stems))] == stems


def test_no_two_inputs_share_a_name(tmp_path):
    names = ["p1/ct.nii", "p2/CT.nii", "p1_ct.nii", "a.jpg", "a.png", "a_2.png", "b_0000.nii", "b_0001.nii"]
    found = inputs_of(tmp_path, *names, "x/b_0001.nii")
    assert len(found) == 8
    for items in (found, [each for item in found for each in item.separately()]):
        assert len({item.name.lower() for item in items}) == len(items)
    by_file = {str(item.paths[0].relative_to(tmp_path)): item.name for item in found}
    assert (by_file["p1_ct.nii"], by_file["a_2.png"], by_file["p2/CT.nii"]) == ("p1_ct", "a_2", "p2_CT")


def test_a_file_given_twice_is_one_input(tmp_path):
    inputs_of(tmp_path, "a.png")
    assert len(find_inputs([tmp_path, tmp_path / "a.png"])) == 1


def test_formats_that_are_not_read_are_still_inputs(tmp_path):
    assert [item.name for item in inputs_of(tmp_path, "a.mgz", "b.txt")] == ["a"]
    assert [item.name for item in find_inputs([tmp_path / "b.txt"])] == ["b"]


def test_missing_paths_and_empty_folders_are_refused(tmp_path):
    with pytest.raises(DataError, match=r"(?s)one: no such.*two: no such"):
        find_inputs([tmp_path / "one", tmp_path / "two"])
    with pytest.raises(DataError, match="no scan found"):
        find_inputs([tmp_path])
