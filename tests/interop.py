"""Programs that we did not write read our files to the same voxels, and we read theirs.

`make interop` installs them and runs this. Its name keeps it out of the normal suite.
"""

import json
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK
import slicerio
from forms import on_grid
from scans.builders import is_in_place, ramp, random_affine, save_itk
from scans.dicom_builders import AXIAL, LPS, PATIENT_POSITIONS, enhanced, save_all, slices
from scipy import ndimage

from graftseg.metrics import dice
from graftseg.rendering.colours import colour_of
from graftseg.scans import Segment, find_segments, read_scan, write_labels, write_segments

VALUES = ramp(37, 29, 9)
_RADIUS = np.linalg.norm(np.indices(VALUES.shape).T - [15, 12, 4], axis=-1).T
_BLOTS = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=VALUES.shape), 1) > 0.03
MASKS = {
    "liver": (_RADIUS < 11) & ((_RADIUS > 6) | (_RADIUS < 2.5)),  # a ring around an island
    "Läsion": _BLOTS & (np.arange(9) % 4 != 2),  # holes, touching corners, the image's edge and empty slices
    "kidney_left": VALUES < 0,
}


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


class Study:
    def __init__(self, folder, affine, is_enhanced=False):
        series = slices(VALUES, affine, SpecificCharacterSet="ISO_IR 192")
        self.folder, self.affine = folder, affine
        self.images = save_all([enhanced(series)] if is_enhanced else series, folder / "ct")
        self.scan = read_scan(self.images)
        self.masks = {name: np.isin(self.scan.pixels[0], VALUES[mask]) for name, mask in MASKS.items()}

    def write(self, ending, names=MASKS):
        segments = [Segment(name, n + 1, colour_of(name), self.masks[name].copy) for n, name in enumerate(names)]
        write_segments(segments, self.scan, self.folder / f"ours{ending}")
        return self.folder / f"ours{ending}"

    def read(self, path):
        return {segment.name: segment.mask_on(self.scan) for segment in find_segments(path)}


@pytest.fixture(params=PATIENT_POSITIONS)
def study(request, tmp_path):
    return Study(tmp_path, PATIENT_POSITIONS[request.param])


@pytest.mark.parametrize("ending", [".seg.dcm", ".rtstruct.dcm"])
@pytest.mark.parametrize("position", [*PATIENT_POSITIONS, "tilted", "enhanced"])
def test_dciodvfy_dcentvfy_and_dcmtk_find_no_error(tmp_path, position, ending):
    study = Study(
        tmp_path,
        PATIENT_POSITIONS.get(position, random_affine(1, 0.3 * (position == "tilted"))),
        position == "enhanced",
    )
    path = study.write(ending)
    said = run("dciodvfy", path) + run("dcentvfy", path, *study.images.iterdir())
    said += run("drtdump" if "rt" in ending else "dcmdump", path)
    assert not [line for line in said.splitlines() if line.startswith(("Error", "Warning", "E:", "W:"))]


@pytest.mark.parametrize("names", [list(MASKS), ["liver", "kidney_left"]], ids=["overlapping", "apart"])
def test_dcmqi_reads_our_seg(study, names):
    path = study.write(".seg.dcm", names)
    run("segimage2itkimage", "--inputDICOM", path, "--outputDirectory", study.folder, "-t", "nrrd", "-p", "q")
    files = json.loads((study.folder / "q-meta.json").read_text())["segmentAttributes"]
    found = {}
    for number, described in enumerate(files, start=1):
        labels = on_grid(study.folder / f"q-{number}.nrrd", study.scan)
        for segment in described:
            found[segment["SegmentLabel"]] = labels == segment["labelID"]
            assert segment["recommendedDisplayRGBValue"] == pytest.approx(colour_of(segment["SegmentLabel"]), abs=2)
    assert all(np.array_equal(found[name], study.masks[name]) for name in names if MASKS[name].any())


def test_we_read_dcmqis_seg(study):
    tissue = {"CodeValue": "85756007", "CodingSchemeDesignator": "SCT", "CodeMeaning": "Tissue"}
    common = {"labelID": 1, "SegmentAlgorithmType": "MANUAL"}
    common |= dict.fromkeys(("SegmentedPropertyCategoryCodeSequence", "SegmentedPropertyTypeCodeSequence"), tissue)
    names = {"a": "liver", "b": "Läsion"}
    described = {"SeriesNumber": "3", "InstanceNumber": "1", "ContentCreatorName": "x", "SeriesDescription": "x"}
    described["segmentAttributes"] = [[common | {"SegmentLabel": label}] for label in names]
    (meta := study.folder / "meta.json").write_text(json.dumps(described))
    files = [save_itk(study.folder / f"{n}.nrrd", MASKS[n].astype(np.int16), study.affine) for n in names.values()]
    options = ("--inputImageList", ",".join(map(str, files)), "--inputDICOMDirectory", study.images)
    run("itkimage2segimage", *options, "--inputMetadata", meta, "--outputDICOM", study.folder / "theirs")
    found = study.read(study.folder / "theirs")
    assert all(np.array_equal(found[label], study.masks[name]) for label, name in names.items())


def test_plastimatch_reads_our_rtstruct(study):
    path, reference = study.write(".rtstruct.dcm"), save_itk(study.folder / "ct.mha", VALUES, study.affine)
    run("plastimatch", "convert", "--input", path, "--fixed", reference, "--output-prefix", study.folder / "p")
    for name in ("liver", "Läsion"):
        (theirs,) = (study.folder / "p").glob(f"{name[0]}*")
        assert np.array_equal(on_grid(theirs, study.scan), study.masks[name]), name


def test_we_read_plastimatchs_series_and_rtstruct(tmp_path):
    image = save_itk(tmp_path / "ct.mha", VALUES, AXIAL)
    save_itk(tmp_path / "masks" / "liver.mha", MASKS["liver"].astype(np.uint8), AXIAL)
    run(
        "plastimatch",
        "convert",
        "--input",
        image,
        "--input-prefix",
        tmp_path / "masks",
        "--output-dicom",
        tmp_path / "p",
    )
    scan = read_scan(tmp_path / "p")
    (segment,) = find_segments(*(tmp_path / "p").glob("rtss*"))
    assert is_in_place(scan, VALUES, AXIAL) and segment.name == "liver"
    assert dice(segment.mask_on(scan), np.isin(scan.pixels[0], VALUES[MASKS["liver"]])) == 100


@pytest.mark.parametrize("ending", [".nii.gz", ".nrrd", ".mha"])
def test_plastimatch_finds_our_label_map_on_its_series(study, ending):
    write_labels(study.masks["Läsion"], study.scan, ours := study.folder / f"ours{ending}")
    reference = save_itk(study.folder / "expected.mha", MASKS["Läsion"].astype(np.uint8), study.affine)
    run(
        "plastimatch", "resample", "--input", ours, "--fixed", reference, "--interpolation", "nn", "--output", reference
    )
    assert np.array_equal(SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(reference)).T, MASKS["Läsion"])


@pytest.mark.parametrize("is_enhanced", [False, True])
@pytest.mark.parametrize(
    "program", ["dcmcjpeg +e1", "dcmcjpeg +el", "dcmcjpls", "dcmcrle", "dcmconv +td", "dcmconv +tb"]
)
def test_we_read_what_dcmtk_compresses_beside_its_dicomdir(tmp_path, program, is_enhanced):
    study = Study(tmp_path, AXIAL, is_enhanced)
    if not is_enhanced:
        run("dcmmkdir", "+id", study.images, "+D", study.images / "DICOMDIR", "+r")
    for path in study.images.glob("IM*"):
        run(*program.split(), path, path)
    assert is_in_place(read_scan(study.images), VALUES, AXIAL)


def test_slicerio_reads_our_segmentation_and_we_read_its(study):
    read = slicerio.read_segmentation(str(study.write(".seg.nrrd", ["liver", "kidney_left"])))
    liver = replace(study.scan, pixels=study.masks["liver"][None])
    assert is_in_place(liver, read["voxels"], LPS @ read["ijkToLPS"])
    study.masks["lesion"] = study.masks["Läsion"]
    read = slicerio.read_segmentation(str(study.write(".seg.nrrd", ["liver", "lesion"])))
    for segment, name in zip(read["segments"], ("liver", "Läsion"), strict=True):
        mask = read["voxels"][segment["layer"]] == segment["labelValue"]
        assert is_in_place(replace(study.scan, pixels=study.masks[name][None]), mask, LPS @ read["ijkToLPS"])
        assert np.multiply(segment["color"], 255) == pytest.approx(colour_of(segment["name"]), abs=0.01)
    slicerio.write_segmentation(str(study.folder / "theirs.seg.nrrd"), read)
    found = study.read(study.folder / "theirs.seg.nrrd")
    assert all(np.array_equal(found[name], study.masks[name]) for name in ("liver", "lesion"))
