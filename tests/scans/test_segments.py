"""Slicer, SEG and RTSTRUCT files: what others wrote is read in place, and what we write reads back exactly."""

import highdicom
import numpy as np
import pydicom
import pytest
import SimpleITK
from hypothesis import given, settings
from hypothesis.extra.numpy import array_shapes, arrays
from pydicom import uid
from scans import dicom_builders
from scans.builders import AFFINE, blocks, noise, ramp, random_affine, save_2d_image, save_nifti, save_slicer
from scans.dicom_builders import AXIAL, LPS, box, enhanced, image, save, save_all, segmentation, slices, structure_set
from scipy import ndimage

from graftseg.runtime.errors import DataError
from graftseg.scans import Segment, find_segments, read_scan, write_segments
from graftseg.scans.dicom.outlines import fill, trace

VALUES = ramp(9, 7, 5)
ORGAN, LESION = (np.zeros(VALUES.shape, np.bool_) for _ in range(2))
ORGAN[1:7, 1:6, [0, 1, 4]], ORGAN[3, 3], LESION[4:9, 2:4, 1] = True, False, True
PATIENT_POSITIONS = dicom_builders.PATIENT_POSITIONS | {"tilted": random_affine(1, shear=0.3)}


def read_back(path, scan):
    """Return each segment as the scan's values under it, which tell its voxels apart in any orientation."""
    return {segment.name: set(scan.pixels[0][segment.mask_on(scan)].tolist()) for segment in find_segments(path)}


def under(**masks):
    return {name: set(VALUES[mask].tolist()) for name, mask in masks.items()}


def write(path, scan, **masks):
    found = {name: np.isin(scan.pixels[0], VALUES[mask]) for name, mask in masks.items()}
    segments = [Segment(name, 300 + n, (250, 10 * n, 40), mask.copy) for n, (name, mask) in enumerate(found.items())]
    write_segments(segments, scan, path)
    return path


@settings(derandomize=True, max_examples=150, deadline=None)
@given(arrays(np.bool_, array_shapes(min_dims=2, max_dims=2, max_side=9)))
def test_any_slice_is_traced_as_one_outline_per_component_and_filled_again_exactly(mask):
    components = [fill([outline], mask.shape) for outline in trace(mask)]
    assert len(components) == ndimage.label(mask)[1]
    assert np.array_equal(sum(components, np.zeros(mask.shape, int)), mask)


@pytest.mark.parametrize("ending", [".seg.dcm", ".rtstruct.dcm", ".seg.nrrd"])
@pytest.mark.parametrize("position", [*PATIENT_POSITIONS, "enhanced"])
def test_segments_read_back_on_the_same_anatomy(tmp_path, position, ending):
    series = slices(VALUES, PATIENT_POSITIONS.get(position, AXIAL))
    scan = read_scan(
        save_all([enhanced(series[1:] + series[:1])] if position == "enhanced" else series, tmp_path / "ct")
    )
    twin = read_scan(
        save_nifti(tmp_path / "a.nii", VALUES, PATIENT_POSITIONS.get(position, AXIAL), [[2, -1], [0, 1], [1, -1]])
    )
    for masks in ({"organ": ORGAN, "lésion": LESION}, {"organ": ORGAN, "rest": ~ORGAN}):
        path = write(tmp_path / f"a{ending}", scan, **masks)
        assert read_back(path, scan) == read_back(path, twin) == under(**masks)


@pytest.mark.parametrize("position", PATIENT_POSITIONS)
def test_highdicom_finds_our_seg_on_its_source_images_and_we_find_its(tmp_path, position):
    series = slices(VALUES, PATIENT_POSITIONS[position])
    scan = read_scan(save_all(series, tmp_path / "ct"))
    ours = highdicom.seg.segread(write(tmp_path / "a.seg.dcm", scan, organ=ORGAN, lesion=LESION, none=VALUES < 0))
    pixels = ours.get_pixels_by_source_instance([each.SOPInstanceUID for each in series])
    assert np.array_equal(pixels.T, [ORGAN, LESION, VALUES < 0])
    theirs = save(segmentation(series, {"organ": ORGAN, "lesion": LESION, "none": VALUES < 0}), tmp_path / "SEG1")
    assert read_back(theirs, scan) == under(organ=ORGAN, lesion=LESION, none=VALUES < 0)


def test_a_seg_has_names_codes_colours_and_its_patient(tmp_path):
    scan = read_scan(save_all(slices(VALUES), tmp_path / "ct"))
    names = {"liver": ORGAN, "kidney_left": LESION, "肝\\" + "é" * 70: LESION}
    dataset = pydicom.dcmread(write(tmp_path / "a.seg.dcm", scan, **names))
    types = [segment.SegmentedPropertyTypeCodeSequence[0] for segment in dataset.SegmentSequence]
    assert [each.SegmentLabel for each in dataset.SegmentSequence] == ["liver", "kidney_left", "肝/" + "é" * 30]
    assert [each.CodeMeaning for each in types] == ["Liver", "Kidney", "Tissue"]
    assert types[1].SegmentedPropertyTypeModifierCodeSequence[0].CodeMeaning == "Left"
    colour = highdicom.color.CIELabColor.from_dicom_value(dataset.SegmentSequence[1].RecommendedDisplayCIELabValue)
    assert colour.to_rgb() == (250, 10, 40)
    assert (dataset.PatientName, dataset.StudyInstanceUID) == ("Prüfling^Secret", "2.25.1")


@pytest.mark.parametrize("position", PATIENT_POSITIONS)
def test_our_contours_lie_in_their_images_and_around_the_right_pixels(tmp_path, position):
    series = slices(VALUES, PATIENT_POSITIONS[position])
    dataset = pydicom.dcmread(write(tmp_path / "a.rtstruct.dcm", read_scan(save_all(series, tmp_path)), a=LESION))
    (contour,) = dataset.ROIContourSequence[0].ContourSequence
    points = sorted(np.reshape(contour.ContourData, (-1, 3)).round(3).tolist())
    assert np.allclose(
        points, sorted(box((3.5, 8.5), (1.5, 3.5), 1, PATIENT_POSITIONS[position]).round(3).tolist()), atol=2e-3
    )
    assert contour.ContourImageSequence[0].ReferencedSOPInstanceUID == series[1].SOPInstanceUID
    assert dataset.ROIContourSequence[0].ROIDisplayColor == [250, 0, 40]
    assert (dataset.PatientName, dataset.FrameOfReferenceUID) == ("Prüfling^Secret", "2.25.2")


@pytest.mark.parametrize("ending", [".seg.dcm", ".rtstruct.dcm"])
def test_an_anonymised_series_and_an_empty_result_are_written(tmp_path, ending):
    series = slices(VALUES)
    for dataset in series:
        del dataset.PatientName, dataset.PatientID, dataset.StudyDate, dataset.AccessionNumber, dataset.SliceThickness
    scan = read_scan(save_all(series, tmp_path / "ct"))
    assert read_back(write(tmp_path / f"a{ending}", scan, a=ORGAN), scan) == under(a=ORGAN)
    assert not any(read_back(write(tmp_path / f"b{ending}", scan, a=VALUES < 0), scan).values())
    empty = pydicom.dcmread(tmp_path / f"b{ending}")
    assert empty.PatientID == "" and empty.get("NumberOfFrames", 1) == 1


def test_a_2d_image_takes_segments_where_the_format_can_hold_them(tmp_path):
    radiograph = image(VALUES[..., 1].T, uid.DigitalXRayImageStorageForPresentation, Modality="DX")
    scan, flat = read_scan(save(radiograph, tmp_path / "a.dcm")), np.arange(5) == 1
    for ending in (".seg.dcm", ".seg.nrrd"):
        assert read_back(write(tmp_path / f"a{ending}", scan, a=ORGAN, b=LESION), scan) == under(
            a=ORGAN & flat, b=LESION
        )
    with pytest.raises(DataError, match="contours need a position"):
        write(tmp_path / "a.rtstruct.dcm", scan, a=ORGAN)
    with pytest.raises(DataError, match="the scan is not DICOM"):
        write(tmp_path / "b.seg.dcm", read_scan(save_2d_image(tmp_path / "b.png", noise(4, 4))), a=ORGAN)


def test_other_kinds_of_seg_give_the_same_voxels(tmp_path):
    series, rest = slices(VALUES), LESION & ~ORGAN
    scan = read_scan(save_all(series, tmp_path / "ct"))
    finer = AXIAL @ [[1 / 3, 0, 0, 2 / 3], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    for dataset in (
        segmentation(series, {"a": ORGAN, "b": rest}, "LABELMAP"),
        segmentation(series, {"a": 0.2 + 0.6 * ORGAN, "b": 0.9 * rest}, "FRACTIONAL"),
        segmentation(series, {"a": ORGAN[1:].repeat(3, 0), "b": rest[1:].repeat(3, 0)}, affine=finer),
        segmentation(series, {"a": ORGAN.swapaxes(0, 2), "b": rest.swapaxes(0, 2)}, affine=AXIAL[:, [2, 1, 0, 3]]),
    ):
        assert read_back(save(dataset, tmp_path / "seg"), scan) == under(a=ORGAN, b=rest)


def test_a_seg_that_skips_slices_and_gives_no_spacing_is_not_stretched(tmp_path):
    series, sparse = slices(VALUES), ORGAN & (np.arange(5) != 1)
    dataset = segmentation(series, {"a": sparse})
    measures = dataset.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
    del measures.SliceThickness, measures.SpacingBetweenSlices
    assert read_back(save(dataset, tmp_path / "seg"), read_scan(save_all(series, tmp_path / "ct"))) == under(a=sparse)


@pytest.mark.parametrize("kind", ["CLOSED_PLANAR", "CLOSEDPLANAR_XOR"])
@pytest.mark.parametrize("position", ["supine", "prone", "tilted"])
def test_contours_are_filled_with_their_holes_whether_along_edges_or_through_centres(tmp_path, position, kind):
    series, affine = slices(VALUES, PATIENT_POSITIONS[position]), PATIENT_POSITIONS[position]
    along_edges = [box(*sides, k, affine) for k in (0, 1, 4) for sides in ([(0.5, 6.5), (0.6, 5.4)], [(2.5, 3.5)] * 2)]
    through_centres = [box(*sides, k, affine) for k in (0, 1, 4) for sides in ([(1, 6), (1, 5)], [(2, 4)] * 2)]
    beyond = [box((3.5, 40), (1.5, 3.5), k, affine) for k in (1, 1, 9)]
    regions = {"a": along_edges, "b": through_centres, "c": beyond, "isocentre": [[[0, 0, 0]]], "empty": []}
    path = save(structure_set(series, regions, kind), tmp_path / "rs")
    assert read_back(path, read_scan(save_all(series, tmp_path / "ct"))) == under(a=ORGAN, b=ORGAN, c=LESION)


@pytest.mark.parametrize(
    ("contour", "cause"),
    [
        (box((1, 5), (1, 5), 1.5), "do not lie on the slices"),
        (box((1, 5), (1, 5), 1, random_affine(0)), "do not lie on the slices"),
        (box((1, 5), (1, 5), 30), "do not overlap"),
        (box((90, 95), (1, 5), 1), "do not overlap"),
        (box((0, 1e8), (0, 1e8), 1), "over the limit"),
    ],
)
def test_contours_that_are_not_on_the_series_are_refused(tmp_path, contour, cause):
    series = slices(VALUES)
    with pytest.raises(DataError, match=cause):
        read_back(
            save(structure_set(series, {"a": [contour]}), tmp_path / "rs"), read_scan(save_all(series, tmp_path / "ct"))
        )


@pytest.mark.parametrize("ending", [".seg.dcm", ".rtstruct.dcm", ".seg.nrrd"])
def test_a_cut_file_of_segments_is_refused_or_whole(tmp_path, ending):
    scan = read_scan(save_all(slices(VALUES), tmp_path / "ct"))
    path = write(tmp_path / f"a{ending}", scan, a=ORGAN, b=LESION)
    whole = path.read_bytes()
    for length in range(len(whole) - 1, len(whole) // 3, -97):
        path.write_bytes(whole[:length])
        try:
            assert read_back(path, scan) == under(a=ORGAN, b=LESION)
        except DataError as error:
            assert path.name in str(error)


@pytest.mark.parametrize("name", ["a.seg.nrrd", "a.nrrd"])
def test_slicers_segments_come_from_the_header_with_layers_and_cropped(tmp_path, name):
    scan = read_scan(save_nifti(tmp_path / "a.nii", VALUES))
    cropped = AFFINE @ [[1, 0, 0, 1], [0, 1, 0, 1], [0, 0, 1, 0], [0, 0, 0, 1]]
    layers = np.stack([7 * ORGAN + 2 * (LESION & ~ORGAN), 7 * LESION], -1).astype(np.uint8)[1:, 1:6]
    path = save_slicer(tmp_path / name, layers, [("Leber ö", 0, 7), ("b", 1, 7), ("", 0, 2), ("d", 1, 1)], cropped)
    assert read_back(path, scan) == under(**{"Leber ö": ORGAN}, b=LESION, Segment_3=LESION & ~ORGAN, d=VALUES < 0)
    early = save_slicer(tmp_path / name, np.stack([ORGAN, LESION], -1).astype(np.uint8), [("a",), ("b",)])
    assert read_back(early, scan) == under(a=ORGAN, b=LESION)
    assert read_back(save_slicer(tmp_path / name, np.zeros((1, 1, 1), np.uint8), [("a", 0, 1)]), scan) == {"a": set()}


@pytest.mark.parametrize(
    ("segments", "cause"),
    [
        ([("a", 0, 1)], "label 2 belongs to no segment"),
        ([("a", 0, 1), ("b", 1, 2)], "more layers"),
        ([(f"s{n}", 0, 1) for n in range(1001)], "1,001 segments, over the limit"),
    ],
)
def test_a_slicer_header_that_does_not_fit_its_voxels_is_refused(tmp_path, segments, cause):
    with pytest.raises(DataError, match=cause):
        read_back(
            save_slicer(tmp_path / "a.nrrd", blocks(1, 2), segments), read_scan(save_nifti(tmp_path / "a.nii", ramp()))
        )


def test_itk_reads_our_slicer_file_as_layers_with_names_and_colours(tmp_path):
    scan = read_scan(save_nifti(tmp_path / "a.nii", VALUES))
    written = SimpleITK.ReadImage(write(tmp_path / "a.seg.nrrd", scan, **{"a\\n\nb": ORGAN, "é": LESION}))
    assert np.array_equal(SimpleITK.GetArrayFromImage(written).T, [300 * ORGAN, 301 * LESION])
    assert written.GetOrigin() == tuple((LPS @ AFFINE)[:3, 3])
    notes = [written.GetMetaData(f"Segment{n}_{key}") for n in (0, 1) for key in ("Name", "Layer", "LabelValue")]
    assert notes == ["a\\n b", "0", "300", "é", "1", "301"]
    assert [round(255 * float(level)) for level in written.GetMetaData("Segment1_Color").split()] == [250, 10, 40]


@pytest.mark.parametrize("tags", [{"SliceThickness": 12}, {"SpacingBetweenSlices": 12}, {"SpacingBetweenSlices": -3}])
def test_a_seg_is_not_spread_by_its_series_thickness_or_wrong_spacing(tmp_path, tags):
    series, ends = slices(VALUES, **tags), ORGAN & (np.arange(5) != 1)
    scan = read_scan(save_all(series, tmp_path / "ct"))
    theirs = segmentation(series, {"a": LESION, "b": ends})
    measures = theirs.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
    measures.SpacingBetweenSlices = tags.get("SpacingBetweenSlices")
    assert read_back(save(theirs, tmp_path / "seg"), scan) == under(a=LESION, b=ends)
    ours = pydicom.dcmread(write(tmp_path / "a.seg.dcm", scan, a=LESION))
    assert ours.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].SpacingBetweenSlices == 3


def test_a_seg_on_thicker_slices_covers_the_thin_ones(tmp_path):
    series, thick = slices(VALUES), AXIAL @ [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 3, 1], [0, 0, 0, 1]]
    path = save(segmentation(series, {"a": LESION[..., 1:3]}, affine=thick), tmp_path / "seg")
    assert read_back(path, read_scan(save_all(series, tmp_path / "ct"))) == under(
        a=LESION[..., 1:2] & (np.arange(5) < 3)
    )


def test_a_seg_whose_frames_are_each_padded_to_a_byte_is_not_shifted(tmp_path):
    series = slices(VALUES)
    dataset = segmentation(series, {"a": ORGAN, "b": LESION, "c": ~ORGAN, "d": ~LESION, "e": VALUES >= 0})
    frames = dataset.pixel_array.reshape(dataset.NumberOfFrames, -1)
    dataset.PixelData = np.packbits(frames, axis=1, bitorder="little").tobytes()
    found = read_back(save(dataset, tmp_path / "seg"), read_scan(save_all(series, tmp_path / "ct")))
    assert found == under(a=ORGAN, b=LESION, c=~ORGAN, d=~LESION, e=VALUES >= 0)


@pytest.mark.parametrize("form", ["groups for each frame", "rounded apart"])
def test_a_seg_is_written_for_slices_that_each_state_their_grid(tmp_path, form):
    series = slices(VALUES)
    if form == "rounded apart":
        series[2].ImageOrientationPatient, series[3].PixelSpacing = [1, 1e-4, 0, -1e-4, 1, 0], [2.0001, 1.5]
    else:
        series = [enhanced(series)]
        for groups in series[0].PerFrameFunctionalGroupsSequence:
            groups.update(series[0].SharedFunctionalGroupsSequence[0])
        series[0].SharedFunctionalGroupsSequence[0].clear()
    scan = read_scan(save_all(series, tmp_path / "ct"))
    assert read_back(write(tmp_path / "a.seg.dcm", scan, a=ORGAN, b=LESION), scan) == under(a=ORGAN, b=LESION)


@pytest.mark.filterwarnings("ignore:The value length")
def test_interpolated_contours_count_and_empty_ones_do_not(tmp_path):
    series = slices(VALUES)
    dataset = structure_set(series, {"a": [box((3.5, 8.5), (1.5, 3.5), k) for k in (0, 1, 2)]})
    _, between, empty = dataset.ROIContourSequence[0].ContourSequence
    between.ContourGeometricType, empty.ContourData, empty.NumberOfContourPoints = "INTERPOLATED_PLANAR", None, 0
    found = read_back(save(dataset, tmp_path / "rs"), read_scan(save_all(series, tmp_path / "ct")))
    assert found == under(a=LESION[..., 1:2] & (np.arange(5) < 2))


@pytest.mark.filterwarnings("ignore:Invalid value")
@pytest.mark.parametrize("ending", [".seg.dcm", ".rtstruct.dcm"])
def test_an_anonymisers_malformed_values_are_left_empty(tmp_path, ending):
    series = slices(VALUES, PatientSex="MALE", PatientBirthDate="00000000", StudyTime="10:10:10")
    dataset = pydicom.dcmread(write(tmp_path / f"a{ending}", read_scan(save_all(series, tmp_path / "ct")), a=ORGAN))
    assert (dataset.PatientSex, dataset.PatientBirthDate, dataset.StudyTime) == ("", "", "")
    assert (dataset.PatientID, dataset.StudyDate) == ("SECRET-ID", "20200102")


def test_the_masks_of_a_segment_at_several_times_are_not_merged(tmp_path):
    series = slices(VALUES)
    dataset = segmentation(series, {"a": ORGAN, "b": LESION})
    for groups in dataset.PerFrameFunctionalGroupsSequence:
        groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber = 1
    with pytest.raises(DataError, match="segment 1 has differing frames in one plane"):
        read_back(save(dataset, tmp_path / "seg"), read_scan(save_all(series, tmp_path / "ct")))
