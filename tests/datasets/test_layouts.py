import json
import unicodedata

import numpy as np
import pytest
from scans.builders import SHAPE, blocks, inside, ramp, save_nifti

from graftseg.datasets import check, open_dataset
from graftseg.labels.names import name_key
from graftseg.runtime.errors import DataError


def build(root, images, masks):
    for name in images:
        save_nifti(root / f"{name}.nii.gz", ramp())
    for name in masks:
        save_nifti(root / f"{name}.nii.gz", blocks(1))


def pairs(path):
    dataset = open_dataset(path)

    def short(files):
        return " ".join(str(file.relative_to(dataset.root)).removesuffix(".nii.gz") for file in files)

    return {case.name: (short(case.images), short(case.labels)) for case in dataset.cases}


@pytest.mark.parametrize(
    ("image", "mask", "name"),
    [
        ("images/a", "masks/a", "a"),
        ("Images/A", "LABELS/a", "A"),
        ("imagesTr/a_0000", "labelsTr/a", "a"),
        ("images/a_0000", "masks/a_0000", "a_0000"),
        ("img/img0001", "label/label0001", "img0001"),
        ("images/site/a", "masks/site/a", "a"),
        ("images/Zoë 1.2", unicodedata.normalize("NFD", "masks/Zoë 1.2"), "Zoë 1.2"),
        ("volume-3", "segmentation-3", "volume-3"),
        ("case_7/imaging", "case_7/segmentation", "case_7"),
        ("p1/images/a", "p1/masks/a", "a"),
        *(("images/a", f"masks/a_{word}", "a") for word in ("mask", "seg", "gt", "Segmentation")),
        *(("a", f"a_{word}", "a") for word in ("mask", "seg", "gt", "segmentation")),
        ("images/a", "images/a_mask", "a"),
    ],
)
def test_an_image_finds_its_mask(tmp_path, image, mask, name):
    build(tmp_path, [image], [mask])
    assert pairs(tmp_path) == {name: (image, mask)}


def test_junk_and_links_in_a_loop_have_no_effect(tmp_path):
    build(tmp_path, ["images/a"], ["masks/a"])
    (tmp_path / "images/__MACOSX").mkdir()
    for name in ("._a.nii.gz", ".DS_Store", "Thumbs.db", "notes.txt", "__MACOSX/a.nii.gz"):
        (tmp_path / "images" / name).write_text("junk")
    (tmp_path / "cases.csv").write_text("case,age\na,50\n")
    (tmp_path / "images/again").symlink_to(tmp_path / "images")
    before = sorted(tmp_path.iterdir())
    assert list(pairs(tmp_path)) == ["a"] and check(tmp_path).problems == ()
    assert sorted(tmp_path.iterdir()) == before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_nnunet_gives_channels_and_names(tmp_path, encoding):
    build(tmp_path, ["imagesTr/a_0000", "imagesTr/a_0001", "imagesTs/b_0000"], ["labelsTr/a"])
    declared = {"channel_names": {"1": "ADC", "0": "T2"}, "labels": {"background": 0, "Lésion": "1"}}
    (tmp_path / "dataset.json").write_text(json.dumps(declared, ensure_ascii=False), encoding=encoding)
    dataset = open_dataset(tmp_path)
    assert (dataset.layout, dataset.channel_names) == ("nnU-Net", ("T2", "ADC"))
    assert [(s.name, s.value) for s in dataset.structures] == [("Lésion", 1)]
    assert pairs(tmp_path) == {"a": ("imagesTr/a_0000 imagesTr/a_0001", "labelsTr/a")}


@pytest.mark.parametrize("as_files", [False, True])
def test_the_decathlons_list_is_followed(tmp_path, as_files):
    build(tmp_path, ["imagesTr/unlisted"], ["labelsTr/other_name"])
    if as_files:
        build(tmp_path, ["imagesTr/a_0000", "imagesTr/a_0001"], [])
    else:
        save_nifti(tmp_path / "imagesTr/a.nii.gz", ramp(*SHAPE, 2))
    declared = {
        "modality": {"0": "T2", "1": "ADC"},
        "labels": {"0": "background", "1": "gland"},
        "training": [{"image": "./imagesTr/a.nii.gz", "label": "./labelsTr/other_name.nii.gz"}],
    }
    (tmp_path / "dataset.json").write_text(json.dumps(declared))
    found = check(tmp_path)
    assert (found.problems, found.case_count, found.channels) == ((), 1, 2) and "unlisted" in found.notes[0]
    assert found.dataset.cases[0].name == "a" and found.dataset.structures[0].name == "gland"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b'{"labels": {"a": 1,}}', "not valid JSON.*line 1"),
        ('{"labels": {"é": 1}}'.encode("cp1252"), "not UTF-8"),
        (b"[]", "expected an object"),
        (b'{"labels": ["a"]}', "must map names"),
        (b'{"labels": {"a": 1.5}}', "whole numbers"),
        (b'{"labels": {"a": 1, "b": 1}}', "same value"),
        (b'{"labels": {"background": 1}}', "must be 0"),
        (b'{"channel_names": {"CT": 0}}', "numbered"),
        (b'{"training": ["a.nii.gz"]}', "an image and a label"),
        (b'{"training": [{"image": "x.nii", "label": "masks/a.nii.gz"}]}', r"x\.nii: listed"),
    ],
)
def test_a_faulty_dataset_json_gets_its_cause(tmp_path, text, cause):
    build(tmp_path, ["images/a"], ["masks/a"])
    (tmp_path / "dataset.json").write_bytes(text)
    with pytest.raises(DataError, match=cause):
        open_dataset(tmp_path)


def test_a_folder_of_train_and_test_is_not_pooled(tmp_path):
    build(tmp_path, ["train/images/a", "test/images/b"], ["train/masks/a", "test/masks/b"])
    with pytest.raises(DataError, match="Give one of them"):
        open_dataset(tmp_path)


def test_repeated_stems_are_told_apart_by_folders_which_are_the_patients(tmp_path):
    names = [f"{folder}/{slice_}" for folder in "abcde" for slice_ in "12"]
    build(tmp_path, [f"images/{name}" for name in names], [f"masks/{name}" for name in names])
    found = [(case.name, case.patient) for case in open_dataset(tmp_path).cases]
    assert found == [(name.replace("/", "_"), name[0]) for name in names]


@pytest.mark.parametrize(
    ("image", "mask"), [("{}/ct", "{}/segmentations/{}"), ("{}/ct", "{}/{}"), ("images/{}", "labels/{}/{}")]
)
def test_a_mask_per_structure_may_overlap_and_a_missing_one_is_not_annotated(tmp_path, image, mask):
    build(tmp_path, [image.format("s1"), image.format("s2")], [mask.format("s2", "Liver")])
    save_nifti(tmp_path / f"{mask.format('s1', 'liver')}.nii.gz", blocks(1, 1))
    save_nifti(tmp_path / f"{mask.format('s1', 'tumour')}.nii.gz", blocks(0, 255, 255))
    dataset = open_dataset(tmp_path)
    liver, tumour = dataset.structures
    assert [(s.name, s.value) for s in dataset.structures] == [("liver", 1), ("tumour", 2)]
    assert [case.name for case in dataset.cases] == ["s1", "s2"]
    first, second = (dataset.load(case)[1] for case in dataset.cases)
    assert np.array_equal(np.isin(first.values, list(liver.members)), inside(blocks(1, 1)))
    assert np.array_equal(np.isin(first.values, list(tumour.members)), inside(blocks(0, 1, 1)))
    assert (first.annotated, second.annotated) == ((True, True), (True, False))


def test_overlaps_too_deep_to_hold_are_ignored_rather_than_mislabelled(tmp_path):
    build(tmp_path, ["s/ct"], [])
    for number in range(40):
        save_nifti(tmp_path / f"s/organ{number:02d}.nii", blocks(number < 2, number < 4))
    dataset = open_dataset(tmp_path)
    labels = dataset.load(dataset.cases[0])[1]
    assert np.array_equal(np.isin(labels.values, list(dataset.structures[1].members)), inside(blocks(1)))
    assert np.array_equal(labels.ignored, inside(blocks(0, 1)))


@pytest.mark.parametrize(
    "text",
    [
        "image,label,patient\nx/é.nii.gz,y/one.nii.gz,007\nx/b.nii.gz,y/two.nii.gz,007\n",
        "\ufeffImage;Mask;Patient ID\r\nx\\é.nii.gz;y\\one.nii.gz;007\r\nx\\b.nii.gz;y\\two.nii.gz;007\r\n;;\r\n",
        'sep=,\nMy cases,,\n\npatient, notes, image_path, label_path\n007,"a, b", x/é.nii.gz ,y/one.nii.gz\n'
        "007,,./x/b.nii.gz,y/two.nii.gz",
        "image\tlabel\tsubject\rx/é.nii.gz\ty/one.nii.gz\t007\rx/b.nii.gz\ty/two.nii.gz\t007\r",
        "image,label,patient\nx/e\u0301.nii.gz,y/one.nii.gz,007\u00a0\nx/b.nii.gz,y/two.nii.gz,007\n",
    ],
)
def test_a_case_list_reads_the_same_as_spreadsheets_save_it(tmp_path, text):
    build(tmp_path, ["x/é", "x/b"], ["y/one", "y/two"])
    (tmp_path / "cases.csv").write_bytes(text.encode())
    assert pairs(tmp_path / "cases.csv") == pairs(tmp_path) == {"é": ("x/é", "y/one"), "b": ("x/b", "y/two")}
    assert [case.patient for case in open_dataset(tmp_path).cases] == ["007", "007"]


def test_a_case_list_gives_channels_and_a_column_per_structure(tmp_path):
    build(tmp_path, ["a/t1", "a/t2", "b/t1", "b/t2"], ["m"])
    rows = ["image1,image2,label:Liver,label:Spleen"]
    rows += ["a/t1.nii.gz,a/t2.nii.gz,m.nii.gz,", "b/t1.nii.gz,b/t2.nii.gz,,m.nii.gz"]
    (tmp_path / "list.csv").write_text("\n".join(rows))
    dataset = open_dataset(tmp_path / "list.csv")
    assert [case.name for case in dataset.cases] == ["a_t1", "b_t1"]
    assert [structure.name for structure in dataset.structures] == ["Liver", "Spleen"]
    scan, labels = dataset.load(dataset.cases[1])
    assert len(scan.pixels) == 2 and labels.annotated == (False, True)
    assert np.array_equal(labels.values, inside(blocks(2)))


def test_every_faulty_row_of_a_case_list_is_named(tmp_path):
    build(tmp_path, ["a"], ["m"])
    rows = [
        "image,label,patient",
        "a.nii.gz,m.nii.gz,1",
        "gone.nii,m.nii.gz,2",
        "a.nii.gz,,",
        "a.nii.gz,m.nii.gz,1",
    ]
    (tmp_path / "list.csv").write_text("\n".join(rows))
    missing, empty, repeated = check(tmp_path / "list.csv").problems
    assert "line 3" in missing and "gone.nii" in missing
    assert "line 4: no label or patient" in empty and "twice" in repeated


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("image,label\né,b".encode("cp1252"), "CSV UTF-8"),
        (b"a,b\n", "names the columns"),
        (b"image,label", "no case"),
    ],
)
def test_an_unreadable_case_list_gets_its_cause(tmp_path, content, cause):
    (tmp_path / "list.csv").write_bytes(content)
    with pytest.raises(DataError, match=cause):
        open_dataset(tmp_path / "list.csv")


def test_names_match_without_case_spaces_underscores_or_hyphens():
    assert len({name_key(name) for name in ("Left Kidney", "left_kidney", "LEFT-KIDNEY", "leftkidney")}) == 1
    assert name_key("left kidney") != name_key("right kidney")
