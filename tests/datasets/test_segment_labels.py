"""Data sets of DICOM series, and those labelled with Slicer, SEG or RTSTRUCT files."""

import json

import numpy as np
import pytest
from pydicom import uid
from scans.builders import ramp, save_2d_image, save_itk, save_nifti, save_slicer
from scans.dicom_builders import AXIAL, box, image, new_uid, save, save_all, segmentation, slices, structure_set

from graftseg.datasets import check, open_dataset
from graftseg.runtime.errors import DataError

VALUES = ramp(9, 7, 5)
LIVER, TUMOUR = (np.zeros(VALUES.shape, np.bool_) for _ in range(2))
LIVER[1:7, 1:6, 1:3], TUMOUR[2:4, 3:5, 2] = True, True
CONTOURS = {"Liver": [box((0.5, 6.5), (0.5, 5.5), k) for k in (1, 2)], "tumour": [box((1.5, 3.5), (2.5, 4.5), 2)]}
LAYERS = np.stack([LIVER, TUMOUR], -1).astype(np.uint8)
BOTH = {"liver": LIVER.sum(), "tumour": TUMOUR.sum()}


def labelled(root):
    """Return the size of each annotated structure in each case, and check that it lies where it was annotated."""
    dataset, found = open_dataset(root), {}
    for case in dataset.cases:
        scan, labels = dataset.load(case)
        found[case.name] = {}
        for structure in (
            s for s, is_annotated in zip(dataset.structures, labels.annotated, strict=True) if is_annotated
        ):
            under = scan.pixels[0][np.isin(labels.values, list(structure.members))]
            assert set(under.tolist()) in (set(VALUES[LIVER].tolist()), set(VALUES[TUMOUR].tolist()))
            found[case.name][str(structure).lower()] = len(under)
    return found


def study(folder, patient):
    series = slices(VALUES, PatientID=patient, StudyInstanceUID=new_uid(), FrameOfReferenceUID=new_uid())
    save_all(series, folder)
    return series


def test_an_export_pairs_segments_with_the_series_that_they_refer_to(tmp_path):
    first, second, third = (study(tmp_path / name / "CT", patient) for name, patient in zip("abc", "PQP", strict=True))
    same_study = {key: first[0].get(key) for key in ("StudyInstanceUID", "FrameOfReferenceUID")}
    save_all(slices(VALUES + 1, **same_study), tmp_path / "a" / "arterial")
    save(structure_set(first, CONTOURS), tmp_path / "plans" / "RS1")
    save(segmentation(second, {"liver": LIVER}), tmp_path / "b" / "CT" / "1.dcm")
    save(segmentation(second, {"tumour": TUMOUR}), tmp_path / "b" / "2.dcm")
    save(segmentation(third, {"LIVER": LIVER}), tmp_path / "a" / "misfiled")
    assert labelled(tmp_path) == {"a_CT": BOTH, "b_CT": BOTH, "c_CT": {"liver": LIVER.sum()}}
    survey = check(tmp_path)
    assert (survey.problems, survey.patient_count, survey.dataset.layout) == ((), 2, "DICOM series with segments")
    assert "1 other series" in survey.notes[0] and "arterial" in survey.notes[0]


def test_studies_whose_patients_were_all_given_one_id_count_as_a_patient_each(tmp_path):
    for name in "ab":
        save(structure_set(study(tmp_path / "images" / name, "ANON"), CONTOURS), tmp_path / "labels" / f"{name}{name}")
    assert labelled(tmp_path) == {"a": BOTH, "b": BOTH} and check(tmp_path).patient_count == 2


def test_segments_whose_references_an_anonymiser_broke_pair_by_name(tmp_path):
    study(tmp_path / "images" / "a", "A")
    save(structure_set(slices(VALUES), CONTOURS), tmp_path / "labels" / "a.dcm")
    assert labelled(tmp_path) == {"a": BOTH}


def test_every_problem_of_an_export_is_listed_at_once(tmp_path):
    save(structure_set(study(tmp_path / "good", "A"), CONTOURS), tmp_path / "good" / "rs")
    study(tmp_path / "bare", "B")
    save(structure_set(slices(VALUES), CONTOURS), tmp_path / "orphan")
    save(structure_set(twice := study(tmp_path / "twice", "C"), CONTOURS), tmp_path / "twice" / "rs")
    save(segmentation(twice, {"liver": LIVER}), tmp_path / "twice" / "seg")
    gap = slices(VALUES, StudyInstanceUID="2.25.8")
    save_all([*gap[:2], *gap[3:], structure_set(gap, CONTOURS)], tmp_path / "gap")
    (tmp_path / "cut.dcm").write_bytes((tmp_path / "orphan").read_bytes()[:200])
    causes = {"bare": "no mask", "orphan": "refers to", "twice": "another mask", "gap": "missing", "cut": "truncated"}
    problems = check(tmp_path).problems
    assert len(problems) == len(causes)
    for name, cause in causes.items():
        assert any(f"/{name}" in problem and cause in problem for problem in problems), name


@pytest.mark.parametrize(
    ("series", "mask"),
    [("images/a.1", "labels/a.1.nii.gz"), ("a.1/DICOM", "a.1/seg.nii"), ("a.1", "a.1/mask.nii"), ("a.1", "a.1_gt.nii")],
)
def test_a_series_pairs_with_a_label_map_by_its_folders_name(tmp_path, series, mask):
    study(tmp_path / series, "A")
    save_nifti(tmp_path / mask, LIVER.astype(np.uint8), AXIAL, [[2, -1], [0, 1], [1, -1]])
    assert labelled(tmp_path) == {"a.1": {"label 1": LIVER.sum()}}


def test_a_label_map_may_be_a_series_too(tmp_path):
    study(tmp_path / "images" / "a", "A")
    save_all(slices(LIVER.astype(np.uint8)), tmp_path / "labels" / "a")
    (tmp_path / "list.csv").write_text("image,label\nimages/a,labels/a")
    assert labelled(tmp_path) == labelled(tmp_path / "list.csv") == {"a": {"label 1": LIVER.sum()}}


def test_single_dicom_images_pair_with_2d_images_pixel_for_pixel(tmp_path):
    save(slices(VALUES[..., 2:], AXIAL * [-1, -1, 1, 1])[0], tmp_path / "ct" / "images" / "a.dcm")
    save(image(VALUES[..., 2].T, uid.ComputedRadiographyImageStorage), tmp_path / "xray" / "images" / "a.dcm")
    for kind in ("ct", "xray"):
        save_2d_image(tmp_path / kind / "masks" / "a.png", TUMOUR[..., 2].T)
        assert labelled(tmp_path / kind) == {"a": {"label 1": TUMOUR.sum()}}


def test_a_case_list_names_folders_and_picks_segments(tmp_path):
    series = study(tmp_path / "a", "A")
    save_all(slices(VALUES + 1, SeriesNumber=3), tmp_path / "a", "other")
    save(structure_set(series, CONTOURS), tmp_path / "rs.dcm")
    save_slicer(tmp_path / "one.seg.nrrd", TUMOUR.astype(np.uint8), [("Segment_1", 0, 1)], AXIAL)
    (path := tmp_path / "list.csv").write_text("image;label\na;rs.dcm")
    assert labelled(path) == {"a_series2": BOTH}
    save(segmentation(series, {"liver": LIVER}), tmp_path / "a" / "seg")
    path.write_text("name,image,label\nx,a,a")
    assert labelled(path) == {"x": {"liver": LIVER.sum()}}
    path.write_text("name,image,label:liver,label:tumour\nx,a,rs.dcm,one.seg.nrrd")
    assert labelled(path) == {"x": BOTH}
    path.write_text("name,image,label:spleen\nx,a,rs.dcm\ny,a,one.seg.nrrd")
    first, second = check(path).problems
    assert "no segment 'spleen'" in first and "Liver, tumour" in first and "2 DICOM series" in second


@pytest.mark.parametrize(
    ("scan", "mask"),
    [("a.nrrd", "a.seg.nrrd"), ("a/7 Abdomen.nrrd", "a/Segments.nrrd"), ("images/a.mha", "labels/a.nrrd")],
)
def test_a_slicer_file_gives_its_structures_their_names(tmp_path, scan, mask):
    save_itk(tmp_path / scan, VALUES, AXIAL)
    save_slicer(tmp_path / mask, LAYERS, [("liver", 0, 1), ("tumour", 1, 1)], AXIAL)
    assert list(labelled(tmp_path).values()) == [BOTH]


def test_segments_of_one_name_are_one_structure(tmp_path):
    save_itk(tmp_path / "a.nrrd", VALUES, AXIAL)
    save_slicer(tmp_path / "a.seg.nrrd", LAYERS[..., ::-1], [("liver", 0, 1), ("Liver", 1, 1)], AXIAL)
    assert labelled(tmp_path) == {"a": {"liver": LIVER.sum()}}


def test_dataset_json_chooses_among_segments_or_else_names_a_slicer_files_values(tmp_path):
    def declare(folder, **labels):
        (tmp_path / folder / "dataset.json").write_text(json.dumps({"labels": labels}))
        return tmp_path / folder

    save(structure_set(study(tmp_path / "rt" / "a", "A"), CONTOURS), tmp_path / "rt" / "rs")
    assert labelled(declare("rt", tumour=1)) == {"a": {"tumour": TUMOUR.sum()}}
    assert "'Liver': not used" in check(tmp_path / "rt").notes[0]
    with pytest.raises(DataError, match=r"names none of its segments \(Liver, tumour\)"):
        open_dataset(declare("rt", spleen=1))
    save_itk(tmp_path / "slicer" / "a.nrrd", VALUES, AXIAL)
    save_slicer(tmp_path / "slicer" / "a.seg.nrrd", 4 * LIVER.astype(np.uint8), [("Segment_1", 0, 4)], AXIAL)
    assert labelled(declare("slicer", liver=4)) == {"a": {"liver": LIVER.sum()}}


def test_overlaps_too_deep_to_learn_get_a_note(tmp_path):
    regions = {f"region {n}": CONTOURS["tumour" if n < 4 else "Liver"][:1] for n in range(20)}
    save(structure_set(study(tmp_path / "a", "A"), regions), tmp_path / "rs")
    assert any("too many structures at once" in note for note in check(tmp_path).notes)
