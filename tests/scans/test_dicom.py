import copy

import nibabel as nib
import numpy as np
import pytest
import SimpleITK
from PIL import Image
from pydicom import uid
from scans.builders import is_in_place, noise, ramp, random_affine
from scans.dicom_builders import AXIAL, enhanced, image, instance, item, recoded, save, save_all, slices

from graftseg.datasets import find_inputs
from graftseg.runtime.errors import DataError
from graftseg.scans import count_frames, read_scan, write_labels

VALUES = ramp(6, 5, 7)
CORONAL = AXIAL[:, [0, 2, 1, 3]]


@pytest.mark.parametrize("seed", range(12))
def test_any_orientation_and_tilt_is_placed_by_the_slices_positions(tmp_path, seed):
    affine = random_affine(seed, shear=0.25 * (seed % 3))
    series = slices(
        VALUES, affine, GantryDetectorTilt=0, SliceThickness=9, SpacingBetweenSlices=(9, 0, -9, None)[seed % 4]
    )
    for dataset, number in zip(series, np.random.default_rng(seed).permutation(7).tolist(), strict=True):
        dataset.InstanceNumber = number
    scan = read_scan(save_all(series, tmp_path / "ct"))
    write_labels(scan.pixels[0].astype(np.uint8), scan, tmp_path / "out.nii")
    assert is_in_place(scan, VALUES, affine) and is_in_place(read_scan(tmp_path / "out.nii"), VALUES, affine)
    qform, code = nib.load(tmp_path / "out.nii").get_qform(coded=True)
    assert code > 0 and np.allclose(qform, scan.native.affine, atol=0.01) == (seed % 3 == 0)


def test_the_label_map_lies_on_the_grid_that_itk_gives_the_series(tmp_path):
    scan = read_scan(folder := save_all(slices(VALUES, random_affine(3)), tmp_path / "ct"))
    write_labels(scan.pixels[0].astype(np.uint8), scan, tmp_path / "out.nii.gz")
    series = SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)))
    written = SimpleITK.ReadImage(tmp_path / "out.nii.gz")
    assert written.IsSameImageGeometryAs(series, 1e-3, 1e-4)
    assert np.array_equal(SimpleITK.GetArrayFromImage(written), SimpleITK.GetArrayFromImage(series))


def test_an_export_gives_a_case_for_each_series_and_passes_over_the_rest(tmp_path):
    for number, dataset in enumerate(slices(VALUES)):
        save(dataset, tmp_path / "DICOM" / "ST1" / "SE1" / f"part{number % 3}" / f"1.2.840.{9 - number}")
    shared, arterial = tmp_path / "DICOM" / "ST2", slices(VALUES + 1, SeriesNumber=4)
    save_all(arterial, shared, "A")
    save_all(slices(VALUES + 2, CORONAL, SeriesNumber=5), shared, "B")
    same_series = {"SeriesNumber": 4, "SeriesInstanceUID": arterial[0].SeriesInstanceUID}
    save_all(slices(ramp(9, 9, 1), CORONAL, **same_series), shared, "plan")
    save_all(slices(ramp(9, 9, 2), ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], **same_series), shared, "scout")
    save(image(noise(8, 8), uid.SecondaryCaptureImageStorage, Modality="CT"), shared / "dose_screen.dcm")
    save(image(noise(8, 8), uid.RTDoseStorage), shared / "dose.dcm")
    save(instance(uid.BasicTextSRStorage, Modality="SR"), shared / "report.dcm")
    directory = instance(uid.MediaStorageDirectoryStorage)
    save(directory, tmp_path / "DICOMDIR")
    (tmp_path / "README").write_text("Made by a PACS")
    found = find_inputs([tmp_path])
    assert [each.name for each in found] == ["SE1", "ST2_series4", "ST2_series5"]
    for number, (each, affine) in enumerate(zip(found, (AXIAL, AXIAL, CORONAL), strict=True)):
        assert is_in_place(read_scan(each.paths), VALUES + number, affine)
    with pytest.raises(DataError, match=r"2 DICOM series \(ST2_series4, ST2_series5\)"):
        read_scan(shared)


def test_a_localiser_counts_where_it_is_all_and_each_orientation_of_a_series_is_a_scan(tmp_path):
    save_all(slices(VALUES[..., :1], ImageType=["LOCALIZER"], StudyInstanceUID="2.25.7"), tmp_path / "a")
    for prefix, affine in (("A", AXIAL), ("B", CORONAL)):
        save_all(slices(VALUES, affine, SeriesInstanceUID="2.25.5"), tmp_path / "b", prefix)
    shapes = {each.name: read_scan(each.paths).geometry.shape for each in find_inputs([tmp_path])}
    assert shapes == {"IM0": (1, 5, 6), "b_series2": (7, 5, 6), "b_series2-2": (5, 7, 6)}


def test_copies_that_share_a_uid_stay_apart_under_names_that_tell_them_apart(tmp_path):
    series = slices(VALUES)
    for patient in ("PA0", "PA1"):
        save_all(series, tmp_path / patient / "ST0" / "SE0")
    found = find_inputs([tmp_path])
    assert [(each.name, len(read_scan(each.paths).files)) for each in found] == [("PA0_ST0_SE0", 7), ("PA1_ST0_SE0", 7)]


def test_a_series_may_be_given_as_its_files(tmp_path):
    files = sorted(save_all(slices(VALUES), tmp_path / "ct").iterdir())
    assert is_in_place(read_scan(files), VALUES, AXIAL) and [each.name for each in find_inputs(files)] == ["ct"]


def test_positions_rounded_to_a_tenth_of_a_millimetre_are_accepted(tmp_path):
    series = slices(ramp(6, 5, 30), np.diag([-0.7, -0.7, 0.625, 1]))
    for dataset, jitter in zip(series, np.random.default_rng(0).normal(0, 1e-4, (30, 6)).round(6), strict=True):
        dataset.ImagePositionPatient = np.round(dataset.ImagePositionPatient + 100 * jitter[:3], 1).tolist()
        dataset.ImageOrientationPatient = (dataset.ImageOrientationPatient + jitter).round(6).tolist()
    scan = read_scan(save_all(series, tmp_path))
    assert np.array_equal(scan.pixels[0], ramp(6, 5, 30).T)
    assert scan.geometry.spacing_mm == pytest.approx((0.625, 0.7, 0.7), abs=0.002)


def changed(dataset, **elements):
    twin = copy.deepcopy(dataset)
    twin.update(elements)
    return twin


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda s: s[:3] + s[4:], r"missing between IM\d \(z = 11 mm\) and IM\d \(z = 17 mm\).* 6 mm apart"),
        (lambda s: [s[0], s[1], s[3]], r"missing between .*z = 8 mm.*z = 14 mm"),
        (lambda s: [*s, s[2]], r"doubled: IM\d \(z = 11 mm\) and IM\d"),
        (lambda s: [*s, changed(s[6], SOPInstanceUID="2.25.9", AcquisitionNumber=2)], r"doubled: .*z = 23 mm"),
        (lambda s: [*s, changed(s[2], ImagePositionPatient=[-10, 20, 11.3])], r"doubled: .*z = 11 mm"),
        (lambda s: s + s, "doubled"),
        (lambda s: [*s[:6], changed(s[6], ImagePositionPatient=[-10, 20, 24.2])], "spacing changes between"),
        (lambda s: [*s[:3], changed(s[3], ImagePositionPatient=[-7, 20, 14]), *s[4:]], "shifted by 3 mm"),
        (lambda s: [*s[:6], changed(s[6], PixelSpacing=[3, 3])], "differs from"),
        (lambda s: [*s[:6], changed(s[6], ImagePositionPatient=None)], "lacks its position"),
        (lambda s: [changed(each, ImageOrientationPatient=None) for each in s], "lacks its position"),
        (lambda s: [*s[:6], changed(s[6], PixelData=s[6].PixelData[:20])], r"IM\d: truncated"),
        (lambda s: [*s[:6], changed(s[6], SOPClassUID=uid.SecondaryCaptureImageStorage, PixelData=b"")], "truncated"),
        (lambda s: [changed(each, ImageType=["ORIGINAL", "MOSAIC"]) for each in s], "mosaic.* 6 more"),
        (lambda s: [enhanced(s[:3] + s[4:])], r"missing between IM0, frame 3 .* and IM0, frame 4"),
        (lambda s: [changed(s[0], NumberOfFrames=5, Rows=1)], "neither positions nor times"),
    ],
)
def test_a_series_that_is_no_grid_is_refused_with_the_place(tmp_path, spoil, cause):
    (found,) = find_inputs([save_all(spoil(slices(VALUES)), tmp_path)])
    with pytest.raises(DataError, match=cause):
        read_scan(found.paths)


@pytest.mark.parametrize("as_one_file", [False, True])
def test_each_slice_is_rescaled_once_by_its_own_slope(tmp_path, as_one_file):
    series, slopes = slices(VALUES), np.arange(1, 8) / 2
    for k, dataset in enumerate(series):
        dataset.RescaleSlope, dataset.RescaleIntercept = slopes[k], -100 * k
    shuffled = [series[k] for k in (3, 0, 6, 1, 5, 2, 4)]
    scan = read_scan(save_all([enhanced(shuffled)] if as_one_file else shuffled, tmp_path))
    assert is_in_place(scan, VALUES * slopes - 100 * np.arange(7), AXIAL)


@pytest.mark.parametrize("stored", [(4095 - VALUES).astype(np.uint16), -1 - VALUES])
def test_monochrome1_is_inverted_once(tmp_path, stored):
    tags = {"PhotometricInterpretation": "MONOCHROME1", "BitsStored": 12, "RescaleSlope": 2, "RescaleIntercept": -50}
    assert is_in_place(read_scan(save_all(slices(stored, **tags), tmp_path)), 2 * VALUES - 50, AXIAL)


SYNTAXES = [
    *(uid.JPEGLosslessSV1, uid.JPEG2000Lossless, uid.JPEGLSLossless, uid.RLELossless),
    *(uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian, uid.ExplicitVRBigEndian),
]


@pytest.mark.parametrize("photometric", ["MONOCHROME2", "MONOCHROME1"])
@pytest.mark.parametrize("syntax", SYNTAXES, ids=lambda syntax: syntax.keyword)
def test_every_transfer_syntax_gives_the_same_values(tmp_path, syntax, photometric):
    values = ramp(40, 36, 2).astype(np.uint16)
    stored = values if photometric == "MONOCHROME2" else ~values
    series = slices(stored, RescaleIntercept=-1024, PhotometricInterpretation=photometric)
    assert is_in_place(read_scan(save_all([recoded(s, syntax) for s in series], tmp_path)), values - 1024.0, AXIAL)


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, *SYNTAXES[:4]], ids=lambda syntax: syntax.keyword)
def test_a_file_cut_anywhere_is_refused_by_name(tmp_path, syntax):
    path = save(recoded(slices(noise(40, 36, 1, dtype=np.uint16))[0], syntax), tmp_path / "a.dcm")
    whole = path.read_bytes()
    step = 7 if syntax == uid.ExplicitVRLittleEndian else 61
    for length in (*range(0, 1000, step), *range(1000, len(whole) - 12, 200), len(whole) - 12):
        path.write_bytes(whole[:length])
        (found,) = find_inputs([tmp_path])
        with pytest.raises(DataError, match=r"a\.dcm"):
            read_scan(found.paths)


def test_files_without_the_preamble_are_found(tmp_path):
    for number, dataset in enumerate(slices(VALUES)):
        del dataset.file_meta
        dataset.save_as(tmp_path / str(number), implicit_vr=True)
    assert is_in_place(read_scan(tmp_path), VALUES, AXIAL)


@pytest.mark.parametrize("tag", ["TriggerTime", "EchoTime", "AcquisitionNumber", "TemporalPositionIndex"])
def test_a_series_with_several_phases_is_a_time_series(tmp_path, tag):
    phases = [slices(VALUES + t, SeriesInstanceUID="2.25.5", **{tag: 5 + 4 * t}) for t in range(3)]
    files = [dataset for phase in phases[::-1] for dataset in phase]
    (found,) = find_inputs([save_all([enhanced(files)] if tag == "TemporalPositionIndex" else files, tmp_path / "a")])
    scan = read_scan(found.paths)
    assert scan.may_be_time and count_frames(found.paths[0]) == 3
    assert all(is_in_place(scan, VALUES + t, AXIAL, t) for t in range(3))
    with pytest.raises(DataError, match=r"missing at .*z = 5 mm.* has 2 where the others have 3"):
        read_scan(save_all(files[1:], tmp_path / "b"))


def test_one_frame_with_a_position_is_a_volume_of_one_slice(tmp_path):
    affine = AXIAL * [1, -1, 1, 1]
    scan = read_scan(save(slices(VALUES, affine)[0], tmp_path / "a.dcm"))
    assert is_in_place(scan, VALUES[..., :1], affine) and scan.geometry.spacing_mm == (3, 2, 1.5)
    write_labels(scan.pixels[0].astype(np.uint8), scan, tmp_path / "a.png")
    assert np.array_equal(Image.open(tmp_path / "a.png"), VALUES[..., 0].T)


def test_images_with_no_position_are_a_2d_image_each(tmp_path):
    radiograph = {"sop_class": uid.DigitalXRayImageStorageForPresentation, "SeriesInstanceUID": "2.25.5"}
    grey, colour, cine = noise(5, 6, top=4000, dtype=np.uint16), noise(5, 6, 3), noise(4, 5, 6)
    save(image(grey, **radiograph), tmp_path / "a.DCM")
    save(image(colour, PhotometricInterpretation="RGB", **radiograph), tmp_path / "b.1")
    save(image(cine, uid.UltrasoundMultiFrameImageStorage, FrameTime=30), tmp_path / "c.dcm")
    found = find_inputs([tmp_path])
    scans = [read_scan(each.paths) for each in found]
    assert [each.name for each in found] == ["a", "b.1", "c"] and all(scan.is_2d for scan in scans)
    for scan, expected in zip(scans, (grey[None], np.moveaxis(colour, 2, 0), cine), strict=True):
        assert np.array_equal(scan.pixels[:, 0], expected) and scan.may_be_time == (expected is cine)
    with pytest.raises(DataError, match="both frames and colours"):
        read_scan(save(image(noise(2, 5, 6, 3), PhotometricInterpretation="RGB", FrameTime=30), tmp_path / "d"))


@pytest.mark.parametrize("frame_count", [{}, {"NumberOfFrames": 1}])
def test_a_palette_and_a_colour_jpeg_are_read_as_rgb(tmp_path, frame_count):
    table, indices = noise(256, 3), noise(16, 16)
    paletted = image(indices, uid.UltrasoundImageStorage, PhotometricInterpretation="PALETTE COLOR")
    for colour, levels in zip(("Red", "Green", "Blue"), table.T, strict=True):
        paletted.add_new(f"{colour}PaletteColorLookupTableDescriptor", "US", [256, 0, 8])
        paletted.add_new(f"{colour}PaletteColorLookupTableData", "OW", levels.tobytes())
    orange = np.full((16, 16, 3), [230, 120, 20], np.uint8)
    photo = recoded(
        image(orange, uid.VLPhotographicImageStorage, PhotometricInterpretation="RGB"), uid.JPEGBaseline8Bit
    )
    for dataset, expected in ((paletted, table[indices]), (photo, orange)):
        scan = read_scan(save(changed(dataset, **frame_count), tmp_path / "a"))
        assert np.abs(np.moveaxis(scan.pixels[:, 0], 0, 2) - expected).max() <= 2


def test_a_header_that_claims_too_much_is_refused_before_decoding(tmp_path, monkeypatch):
    monkeypatch.setattr(SimpleITK.ImageFileReader, "Execute", lambda _: pytest.fail("decoded"))
    monkeypatch.setattr("graftseg.scans.dicom.files.MAX_DEFLATED_DICOM_BYTES", 10_000)
    packed = [recoded(dataset, uid.RLELossless) for dataset in slices(ramp(6, 5, 40))]
    for name, (series, cause) in enumerate(
        [
            ([changed(packed[0], Rows=65535, Columns=65535)], "over the limit of 80,000,000"),
            ([changed(packed[0], NumberOfFrames=2**31 - 1)], "frames, over the limit"),
            ([changed(each, Rows=8000, Columns=8000) for each in packed], "over the limit of 2,147,483,648"),
            ([changed(slices(VALUES)[0], Rows=8000, Columns=8000)], "truncated"),
            ([changed(enhanced(slices(VALUES)), PerFrameFunctionalGroupsSequence=[item()])], "describes 1"),
            ([recoded(image(np.zeros((200, 200), np.uint8)), uid.DeflatedExplicitVRLittleEndian)], "unpacks to over"),
        ]
    ):
        with pytest.raises(DataError, match=cause):
            read_scan(save_all(series, tmp_path / str(name)))


def test_a_folder_with_too_many_files_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("graftseg.scans.listing.MAX_FILES", 6)
    with pytest.raises(DataError, match="over the limit of 6 files"):
        find_inputs([save_all(slices(VALUES), tmp_path)])


@pytest.mark.parametrize("as_one_file", [False, True])
@pytest.mark.parametrize("is_signed", [False, True])
def test_bits_above_those_stored_are_no_part_of_the_value(tmp_path, is_signed, as_one_file):
    values = VALUES - 100 if is_signed else VALUES.astype(np.uint16)
    series = slices(values, BitsStored=12)
    for dataset in series:
        dataset.PixelData = (np.frombuffer(dataset.PixelData, np.uint16) & 0x0FFF | 0x4000).tobytes()
    assert is_in_place(read_scan(save_all([enhanced(series)] if as_one_file else series, tmp_path)), values, AXIAL)


@pytest.mark.parametrize("size", [(8, 8), (40, 36)])
@pytest.mark.parametrize("syntax", SYNTAXES[:3], ids=lambda syntax: syntax.keyword)
def test_a_compressed_frame_of_another_size_than_its_header_is_refused_before_decoding(
    tmp_path, monkeypatch, syntax, size
):
    dataset = recoded(slices(ramp(40, 36, 1).astype(np.uint16))[0], syntax)
    monkeypatch.setattr(SimpleITK.ImageFileReader, "Execute", lambda _: pytest.fail("decoded"))
    with pytest.raises(DataError, match=r"a\.dcm: a compressed frame is 40 x 36 pixels"):
        read_scan(save(changed(dataset, Rows=size[0], Columns=size[1]), tmp_path / "a.dcm"))


@pytest.mark.parametrize("syntax", SYNTAXES[:4], ids=lambda syntax: syntax.keyword)
def test_a_compressed_frame_with_more_bits_than_its_header_is_refused(tmp_path, syntax):
    dataset = recoded(slices(ramp(40, 36, 1).astype(np.uint16))[0], syntax)
    with pytest.raises(DataError, match=r"a\.dcm: a compressed frame has 16 bits .* header says 8\."):
        read_scan(save(changed(dataset, BitsAllocated=8, BitsStored=8, HighBit=7), tmp_path / "a.dcm"))


@pytest.mark.parametrize("size", [(35, 40), (37, 40), (36, 39)])
def test_an_rle_frame_with_another_number_of_pixels_than_its_header_is_refused(tmp_path, size):
    dataset = recoded(slices(ramp(40, 36, 1).astype(np.uint16))[0], uid.RLELossless)
    with pytest.raises(DataError, match=rf"a\.dcm: a compressed frame has 1,440 pixels.* {size[1]} x {size[0]}"):
        read_scan(save(changed(dataset, Rows=size[0], Columns=size[1]), tmp_path / "a.dcm"))


@pytest.mark.parametrize(
    ("pixels", "tags"),
    [
        (noise(7, 301), {}),
        (np.full((7, 301), 9, np.uint8), {}),
        (noise(101, 201, 3), {"PhotometricInterpretation": "RGB"}),
        (noise(3, 7, 9, top=2, dtype=np.uint16), {"FrameTime": 30}),
    ],
    ids=["no runs", "long runs", "colour", "frames"],
)
def test_rle_of_an_odd_size_is_read_as_the_uncompressed_file_is(tmp_path, pixels, tags):
    dataset = image(pixels, uid.UltrasoundImageStorage, **tags)
    plain = read_scan(save(dataset, tmp_path / "a.dcm"))
    assert np.array_equal(read_scan(save(recoded(dataset, uid.RLELossless), tmp_path / "b.dcm")).pixels, plain.pixels)
