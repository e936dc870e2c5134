"""An output folder that several runs and people share loses no mask, and its records say what it holds."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from outputs.test_formats import AFFINE, FIXTURE, VALUES
from scans.builders import save_nifti
from scans.dicom_builders import save_all, slices
from variants import voxels

from graftseg import GraftsegError, Model, evaluate_masks
from graftseg.cli import printing
from graftseg.inference.predictor import Predictor
from graftseg.inference.result import Result
from graftseg.inference.review import Review
from graftseg.outputs.manifest import Manifest
from graftseg.scans import Segment, read_scan, write_labels, write_segments

OTHER = np.roll(VALUES, 3, 0)
UNREADABLE = np.full(VALUES.shape, np.nan, np.float32)
OUT = Path("out")


@pytest.fixture(scope="module")
def stored():
    return Model(FIXTURE / "model", threads=1, quiet=True)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def files(contents):
    """The content of the outputs, without the records."""
    return lambda: {p: c for p, c in contents(OUT).items() if c and p.suffix not in (".json", ".csv")}


def nifti(path, values=VALUES):
    return save_nifti(Path(path), values, AFFINE)


def dicom(path, values=VALUES, **tags):
    return save_all(slices(values, AFFINE, **tags), Path(path))


def table():
    return list(csv.DictReader((OUT / "volumes.csv").read_text("utf-8-sig").splitlines()))


@pytest.mark.parametrize("form", [None, "masks", "slicer", "seg", "rtstruct"])
def test_a_second_patients_scan_of_the_same_name_gets_another_name_for_good(stored, files, form):
    def predict(*paths):
        outcomes = stored.predict_files(paths, OUT, format=form, preview=True, probabilities=True)
        return [outcome.name for outcome in outcomes]

    first, second = dicom("p1/imaging"), dicom("p2/imaging", OTHER)
    assert predict(first) == ["imaging"]
    before = files()
    assert predict(second) == ["p2_imaging"]
    both = files()
    assert before.items() <= both.items() and len(both) == 2 * len(before)
    assert predict(second, first) == ["p2_imaging", "imaging"] and files() == both
    assert {row["input"] for row in table()} == {"p1/imaging", "p2/imaging"}


@pytest.mark.parametrize("status", ["unrecognized", "error"])
def test_a_scan_that_gets_no_mask_removes_none_of_its_namesakes(stored, files, monkeypatch, status):
    stored.predict_files(nifti("p1/imaging.nii.gz"), OUT, preview=True)
    before, second = files(), nifti("p2/imaging.nii.gz", UNREADABLE if status == "error" else OTHER)
    monkeypatch.setattr(Predictor, "predict", lambda _, scan: Result("unrecognized", scan))
    assert stored.predict_files(second, OUT, preview=True)[0].status == status
    assert files() == before and list(Manifest.read(OUT).masks) == ["imaging.nii.gz"]


def test_the_same_relative_path_from_another_folder_is_another_input(stored, tmp_path, monkeypatch):
    outputs = []
    for patient, values in (("p1", VALUES), ("p2", OTHER), ("p1", VALUES)):
        monkeypatch.chdir(nifti(tmp_path / patient / "imaging.nii", values).parent)
        outputs += [each.output for each in stored.predict_files("imaging.nii", tmp_path / OUT)]
    assert outputs == ["imaging.nii", "p2_imaging.nii", "imaging.nii"]


def test_names_that_differ_by_case_or_ending_or_are_taken_by_a_renamed_scan_stay_apart(stored):
    scans = ["a/scan.nii", "b/SCAN.nii", "c/b/scan.nii.gz"]
    names = [stored.predict_files(nifti(path, VALUES + shift), OUT)[0].name for shift, path in enumerate(scans)]
    assert names == ["scan", "b_SCAN", "b_scan_2"]
    outcomes = stored.predict_files([nifti("d/scan.nii", OTHER), nifti("d_scan.nii", OTHER)], OUT)
    assert [outcome.name for outcome in outcomes] == ["d_scan_2", "d_scan"]


def test_a_moved_scan_keeps_its_mask_when_another_takes_its_place(stored, files):
    stored.predict_files(nifti("inbox/imaging.nii"), OUT)
    before = files()
    Path("inbox").rename("done")
    outcomes = stored.predict_files([nifti("inbox/imaging.nii", OTHER), "done"], OUT)
    assert [each.output for each in outcomes] == ["inbox_imaging.nii", "imaging.nii"]
    assert before.items() < files().items()


def test_another_series_in_the_same_folder_is_another_input(stored):
    stored.predict_files(dicom("disc"), OUT)
    (outcome,) = stored.predict_files(dicom("disc", OTHER, SeriesInstanceUID="2.25.77"), OUT)
    assert outcome.name != "disc" and len(Manifest.read(OUT).masks) == 2


@pytest.mark.parametrize("values", [OTHER, UNREADABLE])
def test_the_outputs_of_a_file_that_was_overwritten_are_set_aside(stored, files, values):
    for form in ("masks", None):
        stored.predict_files(nifti("data/images/a.nii"), OUT, format=form, preview=True)
    before = files()
    (outcome,) = stored.predict_files(nifti("data/images/a.nii", values), OUT)
    now = files()
    assert {path: now["replaced/1" / path] for path in before} == before
    assert len(now) == len(before) + bool(outcome.output)
    assert Manifest.read(OUT / "replaced/1").masks.keys() == {"a", "a.nii"} and not Manifest.read(OUT).earlier
    if outcome.output:
        nifti("data/labels/a.nii", voxels(OUT / "a.nii"))
        assert evaluate_masks(OUT, "data", quiet=True).dice == 100


def test_a_scan_is_scored_by_its_own_mask_and_not_by_its_namesakes(stored):
    stored.predict_files(nifti("first/a.nii"), OUT)
    (outcome,) = stored.predict_files(nifti("data/images/a.nii", OTHER), OUT)
    nifti("data/labels/a.nii", voxels(OUT / outcome.output))
    assert not np.array_equal(voxels(OUT / "a.nii"), voxels(OUT / outcome.output))
    assert evaluate_masks(OUT, "data", quiet=True).dice == 100


def test_a_folder_of_the_last_release_is_taken_over_without_loss(files):
    released = FIXTURE.with_name("format-4")
    for source, target in (("masks", OUT), ("masks", "corrected"), ("scans", "scans")):
        shutil.copytree(released / source, target)
    model, before = Model(released / "model", threads=1, quiet=True), files()
    assert model.predict_files("scans", OUT)[0].output == "liver.nii.gz"
    assert files()[Path("replaced/1/liver.nii.gz")] == before[Path("liver.nii.gz")]
    mask = nib.load("corrected/liver.nii.gz")
    nib.save(nib.Nifti1Image(np.zeros(mask.shape, np.uint8), mask.affine), "corrected/liver.nii.gz")
    (outcome,) = model.predict_files("scans", "corrected")
    assert outcome.is_edited and outcome.volumes[0].volume_ml == 0


def test_a_second_run_is_told_at_once_and_spoils_nothing(stored, monkeypatch):
    predict, second, errors = Predictor.predict, nifti("b.nii"), []

    def meanwhile(self, scan):
        with pytest.raises(GraftsegError) as refused:
            Model(stored.folder, quiet=True).predict_files(second, OUT)
        errors.append(str(refused.value))
        return predict(self, scan)

    with monkeypatch.context() as patch:
        patch.setattr(Predictor, "predict", meanwhile)
        assert [each.status for each in stored.predict_files([nifti("a.nii"), nifti("c.nii")], OUT)] == ["ok"] * 2
    assert len(errors) == 2 and all("another `predict` is writing here" in error for error in errors)
    stored.predict_files(second, OUT)
    assert Manifest.read(OUT).masks.keys() == {"a.nii", "b.nii", "c.nii"} and not list(OUT.glob(".*"))


def erase_first_slice(result, outcome, form):
    """Correct the output as an editor would. Returns the volumes that it then has."""
    labels, scan, path = result.voxels.copy(), result.scan, OUT / outcome.output
    labels[0] = 0
    masks = {"heart": labels > 0, "cavity": labels == 2}
    if form == "masks":
        for name, mask in masks.items():
            write_labels(mask, scan, OUT / outcome.masks[name])
    elif form:
        write_segments([Segment(n, v, (0, 0, 0), masks[n].copy) for v, n in result.labels.items()], scan, path)
    else:
        write_labels(labels, scan, path)
    return [each.sum() * scan.geometry.voxel_ml for each in (labels == 1, labels > 0, labels == 2, labels == 2)]


@pytest.mark.parametrize("form", [None, "masks", "slicer", "seg", "rtstruct"])
@pytest.mark.parametrize("is_in_run", [True, False])
def test_a_corrected_mask_is_kept_marked_and_measured_again(stored, files, form, is_in_run):
    scan, other = dicom("a"), dicom("b", OTHER, SeriesInstanceUID="2.25.77")
    (first,) = stored.predict_files(scan, OUT, format=form)
    expected = erase_first_slice(stored.predict(scan), first, form)
    before = files()
    assert expected[0] < first.volumes[0].volume_ml
    for options in ({}, {"structures": ["heart"]}):
        outcomes = stored.predict_files([other, scan] if is_in_run else other, OUT, format=form, **options)
        assert {each.status for each in outcomes} == {"ok"} and not outcomes[0].review
        entry = Manifest.read(OUT).masks[first.output]
        assert before.items() < files().items() and entry.review == (Review(reason="edited"),)
        rows = [row for row in table() if row["output"] == first.output]
        assert [float(row[key]) for row in rows for key in ("volume_ml", "whole_ml")] == pytest.approx(expected)
        assert [row["review"] for row in rows] == ["edited"] * 2


def test_a_correction_outlasts_another_model_a_move_and_a_new_scan_in_its_place(stored):
    scan = nifti("in/a.nii")
    (first,) = stored.predict_files(scan, OUT)
    erase_first_slice(stored.predict(scan), first, None)
    corrected = (OUT / "a.nii").read_bytes()
    assert Model(FIXTURE.with_name("format-4") / "model", quiet=True).predict_files(scan, OUT)[0].is_edited
    assert stored.predict_files(Path("in").rename("moved"), OUT)[0].is_edited
    assert stored.predict_files(nifti("moved/a.nii", OTHER), OUT)[0].output == "moved_a.nii"
    assert (OUT / "a.nii").read_bytes() == corrected
    nifti(OUT / "a.nii", np.zeros(VALUES.shape, np.float32))  # corrected again, when its scan is gone
    stored.predict_files("moved", OUT)
    assert [volume.whole_ml for volume in Manifest.read(OUT).masks["a.nii"].volumes] == [0, 0]


def test_a_corrected_series_is_measured_frame_by_frame_and_predicted_again_once_removed(stored):
    cine = nifti("cine.nii", np.stack([VALUES] * 2, -1))
    (first,) = stored.predict_files(cine, OUT)
    nifti(OUT / "cine.nii", voxels(OUT / "cine.nii") * np.uint8([1, 0]))
    volumes = stored.predict_files(cine, OUT)[0].volumes
    assert volumes[::2] == first.volumes[::2] and [volume.whole_ml for volume in volumes[1::2]] == [0, 0]
    (OUT / "cine.nii").unlink()
    assert stored.predict_files(cine, OUT) == [first]


def test_a_corrected_2d_image_is_marked_and_has_no_volumes(stored):
    image_2d = FIXTURE / "scans" / "mole.png"
    stored.predict_files(image_2d, OUT)
    scan = read_scan(image_2d)
    write_labels(np.zeros(scan.geometry.shape, np.uint8), scan, OUT / "mole.png")
    (outcome,) = stored.predict_files(image_2d, OUT)
    assert (outcome.status, outcome.is_edited, outcome.volumes) == ("ok", True, ())


def test_a_corrected_mask_that_cannot_be_read_is_kept_and_is_that_scans_error(stored):
    scans = [nifti("a.nii"), nifti("b.nii")]
    stored.predict_files(scans, OUT)
    (OUT / "a.nii").write_bytes(b"half saved")
    assert [(each.status, bool(each.volumes)) for each in stored.predict_files(scans, OUT)] == [
        ("error", False),
        ("ok", True),
    ]
    assert (OUT / "a.nii").read_bytes() == b"half saved"
    shutil.copy(OUT / "b.nii", OUT / "a.nii")
    mended, other = stored.predict_files(scans, OUT)
    assert (mended.status, mended.is_edited, mended.volumes) == ("ok", True, other.volumes)


def test_reasons_for_review_reach_the_manifest_the_table_and_the_last_line(stored, monkeypatch, capsys):
    doubts = (Review(structure="cavity", reason="truncated"), Review(reason="unusual_scan"))
    predict, reviews = Predictor.predict, iter([doubts, ()])
    monkeypatch.setattr(Predictor, "predict", lambda *given: replace(predict(*given), review=next(reviews)))
    scans = [nifti("a.nii"), nifti("b.nii")]
    for _ in range(2):  # the second run keeps the masks
        printing.predicted(stored.predict_files(scans, OUT), OUT)
        assert [case["review"] for case in json.loads((OUT / "manifest.json").read_text())["cases"]] == [
            [{"structure": "cavity", "reason": "truncated"}, {"structure": None, "reason": "unusual_scan"}],
            [],
        ]
        assert [[*row.values()][-1] for row in table()] == ["unusual_scan", "truncated unusual_scan", "", ""]
        last = capsys.readouterr().out.splitlines()[-1]
        assert last.startswith("1 of 2 masks need review (truncated: 1, unusual_scan: 1).")
