"""Whole runs of `predict` and `evaluate` on each form of input and each --format, with a small stored model."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pytest
from forms import FORMS, least_dice, on_grid
from scans.builders import random_affine, save_nifti
from scans.dicom_builders import PATIENT, save_all, slices
from variants import voxels

from graftseg import DataError, GraftsegError, Model, evaluate_masks
from graftseg.metrics import dice
from graftseg.outputs.manifest import Outcome, Volume
from graftseg.outputs.volumes import volumes_csv
from graftseg.rendering.colours import colour_of
from graftseg.scans import find_segments, read_scan

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1"
HEART = nib.load(FIXTURE / "scans" / "heart.nii.gz")
VALUES, AFFINE = HEART.get_fdata().round().astype(np.int16), HEART.affine


@pytest.fixture(scope="module")
def stored():
    return Model(FIXTURE / "model", threads=1, quiet=True)


@pytest.fixture(scope="module")
def clean(stored):
    return stored.predict(VALUES, affine=AFFINE)


@pytest.fixture
def series(tmp_path):
    return save_all(slices(VALUES, AFFINE), tmp_path / "data" / "images" / "a")


@pytest.mark.parametrize("form", FORMS)
def test_a_scan_in_any_form_gives_the_clean_files_mask(stored, clean, tmp_path, form):
    (outcome,) = stored.predict_files(FORMS[form](VALUES, AFFINE, tmp_path / "a"), tmp_path / "out")
    mask = on_grid(tmp_path / "out" / outcome.output, clean.scan)
    assert min(dice(mask == value, clean.voxels == value) for value in (1, 2)) >= least_dice(form)
    assert outcome.output.endswith({"NIf": (".nii", ".gz"), "NRR": ".nrrd", "Met": ".mha", "DIC": ".nii.gz"}[form[:3]])


@pytest.mark.parametrize("top", [100, 1e6])
def test_nan_and_any_range_of_intensities_leave_an_mris_mask_alone(stored, clean, top):
    values = VALUES * (top / VALUES.max())
    values[:4], values[:, :4] = np.nan, np.nan
    assert dice(stored.predict(values, affine=AFFINE, expert="heart").mask > 0, clean.mask > 0) > 97


def test_padding_leaves_a_cts_mask_alone():
    model = Model(FIXTURE.with_name("format-2") / "model", threads=1)
    ct = nib.load(FIXTURE.with_name("format-2") / "scans" / "liver.nii.gz")
    values, expected = ct.get_fdata(), model.predict(ct.get_filename(), expert="liver").mask > 0
    for outside in (-2048, -3024):
        values[-4:], values[:, -4:] = outside, outside
        assert dice(model.predict(values, affine=ct.affine, expert="liver").mask > 0, expected) >= 99


@pytest.mark.parametrize("seed", range(3))
def test_a_mask_keeps_its_place_through_resampling_on_any_grid(stored, clean, tmp_path, seed):
    leaning = np.eye(4)
    leaning[:3] = 0.9 * np.eye(4)[:3] + 0.1 * random_affine(seed)[:3] / [6, 6, 6, 0.1]
    affine = leaning @ AFFINE @ np.diag([1 / 3, 1 / 2, 1, 1])
    finer = save_nifti(tmp_path / "a.nii", VALUES.repeat(3, 0).repeat(2, 1), affine, [[1, -1], [2, 1], [0, -1]])
    stored.predict(finer, expert="heart").save(tmp_path / "mask.mha")
    expected = read_scan(save_nifti(tmp_path / "b.nii", clean.mask.repeat(3, 0).repeat(2, 1), affine))
    assert dice(on_grid(tmp_path / "mask.mha", expected) > 0, expected.pixels[0] > 0) > 85


@pytest.mark.parametrize(
    ("form", "name"), [("seg", "a.seg.dcm"), ("rtstruct", "a.rtstruct.dcm"), ("slicer", "a.seg.nrrd")]
)
def test_segments_hold_each_whole_structure_and_serve_as_labels_and_as_masks(
    stored, clean, series, tmp_path, form, name
):
    (outcome,) = stored.predict_files(series, tmp_path / "out", format=form)
    segments = {each.name: each.mask_on(clean.scan) for each in find_segments(tmp_path / "out" / name)}
    assert outcome.output == name and list(segments) == ["heart", "cavity"]
    assert all(np.array_equal(mask, clean.layer(structure)) for structure, mask in segments.items())
    data = tmp_path / "data"
    shutil.copytree(tmp_path / "out", data / "labels")
    assert stored.evaluate(data).dice == evaluate_masks(tmp_path / "out", data, quiet=True).dice == 100
    (data / "labels" / name).unlink()
    clean.save(data / "labels" / "a.nii")
    (data / "dataset.json").write_text('{"labels": {"Heart": 1, "cavity": 2}}')
    assert [each.dice for each in evaluate_masks(tmp_path / "out", data, quiet=True).structures] == [100, 100]


def test_an_outer_mask_may_be_annotated_with_or_without_what_is_nested_in_it(stored, clean, tmp_path):
    for case, heart in (("with", clean.mask > 0), ("without", clean.mask == 1)):
        for name, values in (("mri", VALUES), ("heart", heart), ("cavity", clean.mask == 2)):
            save_nifti(tmp_path / case / f"{name}.nii", values.astype(np.int16), AFFINE)
    assert [score.dice for score in stored.evaluate(tmp_path).scores] == [100] * 4


def test_a_series_with_segments_can_be_learned(stored, series, tmp_path):
    stored.predict(series).save(series / "a.rtstruct.dcm")
    model = Model(shutil.copytree(stored.folder, tmp_path / "model"), quiet=True)
    expert = model.learn(series, name="again", replaces="heart", steps=1)
    assert {structure.name for structure in expert.structures} == {"heart", "cavity"}
    assert not [path for path in model.folder.rglob("*.json") if "SECRET" in path.read_text().upper()]


def test_a_format_that_cannot_hold_a_scan_is_that_scans_error(stored, tmp_path):
    cine = save_nifti(tmp_path / "cine.nii", np.stack([VALUES] * 2, -1), AFFINE)
    for form, causes in {
        "png": ["one slice", "ok", "one slice"],
        "nifti": ["ok", "ok", "ok"],
        "slicer": ["ok", "ok", "one frame"],
        "seg": ["not DICOM"] * 3,
    }.items():
        outcomes = stored.predict_files([FIXTURE / "scans", cine], tmp_path / form, format=form)
        assert all(cause in (each.message or each.status) for each, cause in zip(outcomes, causes, strict=True))


def test_a_name_too_long_for_its_ending_is_that_scans_error(stored, tmp_path):
    scans = [save_nifti(tmp_path / f"{name}.nii", VALUES, AFFINE) for name in ("x" * 250, "y")]
    assert [each.status for each in stored.predict_files(scans, tmp_path / "out", format="slicer")] == ["error", "ok"]


def test_patient_tags_go_only_into_dicom(stored, series, tmp_path):
    save_all(slices(VALUES, AFFINE, SeriesDescription="Secret", SeriesNumber=3), series, "B")
    for form in (None, "masks", "slicer", "seg"):
        outcomes = stored.predict_files(series.parent, tmp_path / "out", format=form)
    assert [(each.output, each.series) for each in outcomes[:2]] == [("a_series3.seg.dcm", 3), ("a_series2.seg.dcm", 2)]
    for path in (path for path in (tmp_path / "out").rglob("*") if path.is_file()):
        content = nib.load(path).header.binaryblock if path.suffix == ".gz" else path.read_bytes()
        has_tags = [tag in content.upper() + path.name.upper().encode() for tag in (b"SECRET", b"19470311", b"2.25.1")]
        assert has_tags == [path.suffix == ".dcm"] * 3, path.name
    assert pydicom.dcmread(tmp_path / "out" / outcomes[0].output).PatientID == PATIENT["PatientID"]


def test_reading_leaves_a_read_only_folder_as_it_was(stored, series, tmp_path, contents):
    stored.predict(series).save(series / "a.seg.dcm")
    before = contents(tmp_path / "data")
    series.chmod(0o555)
    assert stored.predict_files(series, tmp_path / "out")[0].status == "ok" and stored.evaluate(series).dice == 100
    series.chmod(0o755)
    assert contents(tmp_path / "data") == before


def test_no_output_overwrites_an_input(stored, series, tmp_path, contents):
    scan = shutil.copy(HEART.get_filename(), tmp_path / "a.nii.gz")
    header = FORMS["NRRD, detached"](VALUES, AFFINE, tmp_path / "nrrd")
    header.write_text(header.read_text().replace("a.raw", "volumes.csv"))
    (header.parent / "a.raw").rename(header.parent / "volumes.csv")
    before = contents(tmp_path)
    with pytest.raises(DataError, match="overwrite this input"):
        stored.predict(scan).save(scan)
    for source, form in ((series, "masks"), (header, None)):
        with pytest.raises(GraftsegError, match="overwrite this input"):
            stored.predict_files(source, source.parent, format=form)
    assert contents(tmp_path) == before


def test_volumes_are_in_millilitres_for_each_structure_and_frame(stored, tmp_path):
    sheared = AFFINE.copy()
    sheared[1, 2] = 4
    save_nifti(tmp_path / "in" / "é.nii", VALUES, sheared)
    save_nifti(tmp_path / "in" / "cine.nii", np.stack([VALUES] * 2, -1), AFFINE)
    stored.predict_files([tmp_path / "in", FIXTURE / "scans" / "mole.png"], tmp_path / "out")
    rows = list(csv.DictReader((tmp_path / "out" / "volumes.csv").read_text("utf-8-sig").splitlines()))
    assert [(row["output"], row["structure"], row["frame"]) for row in rows] == [
        *(("cine.nii", name, frame) for name in ("heart", "cavity") for frame in "01"),
        *(("é.nii", name, "") for name in ("heart", "cavity")),
    ]
    mask, voxel_ml = voxels(tmp_path / "out" / "é.nii"), np.prod(HEART.header.get_zooms()) / 1000
    found = [float(row[column]) for row in rows[4:] for column in ("volume_ml", "whole_ml")]
    assert found == pytest.approx([each.sum() * voxel_ml for each in (mask == 1, mask > 0, mask == 2, mask == 2)])


def test_names_in_the_volumes_stay_text_in_a_spreadsheet():
    volume = Volume(structure='@a;"b"', label=1, frame=None, volume_ml=1.5, whole_ml=2)
    content = volumes_csv([Outcome(input="=1+1", output="-a.nii", status="ok", volumes=(volume,))])
    assert content.decode("utf-8-sig").splitlines()[1] == '''"'=1+1","'-a.nii","'@a;""b""",1,"",1.5,2.0,""'''


def test_a_structures_colour_follows_from_its_name_alone(stored, tmp_path):
    stored.predict_files(HEART.get_filename(), tmp_path)
    (case,) = json.loads((tmp_path / "manifest.json").read_text())["cases"]
    assert case["colours"] == {"heart": "#8ad224", "cavity": "#b1ce12"}
    assert colour_of("Left Kidney") == colour_of("left_kidney") != colour_of("right_kidney")


def test_a_nifti_needs_neither_itk_nor_highdicom(tmp_path):
    script = (
        "import sys, pathlib, graftseg.outputs.state, graftseg.datasets as d, graftseg.scans as s;"
        "scan = s.read_scan(d.find_inputs([sys.argv[1]])[0].paths);"
        "s.write_labels(scan.pixels[0] > 0, scan, pathlib.Path(sys.argv[2]));"
        "print(*{'nibabel', 'SimpleITK', 'highdicom'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, FIXTURE / "scans", tmp_path / "a.nii"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.split() == ["nibabel"]
