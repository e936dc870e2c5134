import gzip
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from scans.builders import AFFINE, ORIENTATIONS, SHAPE, blocks, inside, patch_header, ramp, save_nifti
from scipy.spatial.transform import Rotation

from graftseg.runtime.errors import DataError
from graftseg.scans import label_suffix, read_scan, stem, write_labels


def oblique(*degrees):
    affine = AFFINE.copy()
    affine[:3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() @ affine[:3]
    return affine


def test_z_runs_to_superior_y_to_posterior_and_x_to_the_left(tmp_path):
    scan = read_scan(save_nifti(tmp_path / "a.nii.gz", ramp()))
    assert np.array_equal(scan.pixels[0], inside(ramp()))
    assert scan.pixels.dtype == np.float32 and scan.pixels.flags.c_contiguous and scan.pixels.flags.writeable
    assert scan.geometry.spacing_mm == (3, 2, 1.5)
    assert np.allclose(scan.geometry.affine @ [0, 0, 0, 1], AFFINE @ [5, 4, 0, 1])
    assert not scan.is_2d and label_suffix(Path("a.NII")) == ".nii"


@pytest.mark.parametrize("affine", [AFFINE, oblique(20, -30, 10), oblique(0, 0, 45)])
def test_all_48_storage_orders_read_alike_and_are_written_back_on_their_own_grid(tmp_path, affine):
    clean = read_scan(save_nifti(tmp_path / "clean.nii", ramp(), affine))
    for orientation in ORIENTATIONS:
        path = save_nifti(tmp_path / "a.nii", ramp(), affine, orientation)
        scan = read_scan(path)
        assert np.array_equal(scan.pixels, clean.pixels)
        assert np.allclose(scan.geometry.affine, clean.geometry.affine, atol=1e-4)
        write_labels(scan.pixels[0].astype(int), scan, tmp_path / "out.nii")
        written, original = nib.load(tmp_path / "out.nii", mmap=False), nib.load(path, mmap=False)
        assert np.array_equal(written.get_fdata(), original.get_fdata())
        assert np.array_equal(written.affine, original.affine)


@pytest.mark.parametrize("seed", range(20))
def test_every_voxel_keeps_its_place_in_the_world(tmp_path, seed):
    random = np.random.default_rng(seed)
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_quat(random.normal(size=4)).as_matrix() * random.uniform(0.2, 8, 3)
    affine[:3, 3] = random.uniform(-500, 500, 3)
    shape = tuple(random.integers(1, 7, 3))
    scan = read_scan(save_nifti(tmp_path / "a.nii", ramp(*shape), affine))
    for index in np.ndindex(scan.geometry.shape):
        own = np.unravel_index(int(scan.pixels[0][index]), shape)
        assert np.allclose(scan.geometry.affine @ [*index, 1], affine @ [*own, 1], atol=1e-3)


def test_a_sheared_sform_wins_over_the_qform_and_both_are_written_back(tmp_path):
    sheared = AFFINE.copy()
    sheared[1, 2] = 0.4
    image = nib.Nifti1Image(ramp(), sheared)
    image.set_qform(np.diag([-1.5, 2, 3, 1]), code=1, update_affine=False)
    nib.save(image, tmp_path / "a.nii")
    scan = read_scan(tmp_path / "a.nii")
    assert np.array_equal(scan.pixels[0], inside(ramp()))
    write_labels(inside(blocks(1)), scan, tmp_path / "out.nii.gz")
    header = nib.load(tmp_path / "out.nii.gz").header
    assert np.allclose(header.get_sform(), sheared) and header["sform_code"] == 2
    assert np.allclose(header.get_qform(), np.diag([-1.5, 2, 3, 1])) and header["qform_code"] == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"sform_code": 0, "qform_code": 1},
        {"sform_code": 0, "qform_code": 1, "pixdim": [0, 1.5, -2, 3, 1, 1, 1, 1]},
        {"qform_code": 1, "srow_x": 0, "srow_y": 0, "srow_z": 0},
        {"sform_code": 0, "qform_code": 0},
        {"vox_offset": 0},
    ],
)
def test_a_header_with_gaps_falls_back_to_what_it_has(tmp_path, fields):
    scan = read_scan(patch_header(save_nifti(tmp_path / "a.nii", ramp()), **fields))
    assert np.array_equal(scan.pixels[0], inside(ramp()))
    assert scan.geometry.spacing_mm == (3, 2, 1.5)


@pytest.mark.parametrize(
    ("slope", "intercept", "expected"),
    [(4, -100, ramp() * 4 - 100), (0, 7, ramp()), (np.nan, np.nan, ramp()), (2, np.nan, ramp() * 2)],
)
def test_scaling_is_applied_only_where_it_is_set(tmp_path, slope, intercept, expected):
    path = patch_header(save_nifti(tmp_path / "a.nii", ramp()), scl_slope=slope, scl_inter=intercept)
    assert np.array_equal(read_scan(path).pixels[0], inside(expected))


@pytest.mark.parametrize(("code", "mm"), [(1, 1000), (2, 1), (3, 0.001), (0, 1), (1 + 8, 1000)])
def test_spacing_is_in_millimetres_whatever_the_units(tmp_path, code, mm):
    scan = read_scan(patch_header(save_nifti(tmp_path / "a.nii", ramp()), xyzt_units=code))
    assert scan.geometry.spacing_mm == pytest.approx((3 * mm, 2 * mm, 1.5 * mm))
    write_labels(inside(blocks(1)), scan, tmp_path / "out.nii")
    assert read_scan(tmp_path / "out.nii").geometry.matches(scan.geometry)


@pytest.mark.parametrize("shape", [(6, 5, 4, 1), (6, 5, 1), (6, 5)])
def test_singleton_axes_are_dropped_inside_and_kept_in_the_output(tmp_path, shape):
    scan = read_scan(save_nifti(tmp_path / "a.nii", ramp(*shape)))
    assert np.array_equal(scan.pixels, inside(ramp(*shape).reshape(6, 5, -1))[None])
    assert np.array_equal(scan.to_native(scan.pixels[0]), ramp(*shape))


def test_a_fifth_axis_is_channels_and_never_frames(tmp_path):
    values = ramp(*SHAPE, 1, 3)
    scan = read_scan(save_nifti(tmp_path / "a.nii", values))
    assert np.array_equal(scan.pixels[2], inside(values[..., 0, 2]))
    assert scan.frames() == [scan]
    assert scan.to_native(inside(blocks(1))).shape == SHAPE


def test_the_frames_of_a_series_give_a_4d_mask(tmp_path):
    values = ramp(*SHAPE, 3)
    scan = read_scan(save_nifti(tmp_path / "a.nii", values))
    frames = scan.frames()
    assert len(scan.pixels) == 3 and [len(frame.pixels) for frame in frames] == [1, 1, 1]
    write_labels(np.stack([frame.pixels[0].astype(int) for frame in frames]), scan, tmp_path / "out.nii.gz")
    assert np.array_equal(nib.load(tmp_path / "out.nii.gz").get_fdata(), values)


def test_rgb_voxels_are_three_channels(tmp_path):
    values = np.zeros(SHAPE, [(colour, "u1") for colour in "RGB"])
    values["G"] = ramp()
    pixels = read_scan(save_nifti(tmp_path / "a.nii", values)).pixels
    assert np.array_equal(pixels[1], inside(ramp())) and not pixels[[0, 2]].any()


def test_several_files_are_channels_only_on_one_grid(tmp_path):
    first = save_nifti(tmp_path / "a.nii", ramp())
    second = save_nifti(tmp_path / "b.nii", ramp() + 1, orientation=ORIENTATIONS[13])
    assert np.array_equal(read_scan([first, second]).pixels, [inside(ramp()), inside(ramp() + 1)])
    with pytest.raises(DataError, match=r"c\.nii.*one grid"):
        read_scan([first, save_nifti(tmp_path / "c.nii", ramp(), np.eye(4))])


def test_nan_and_infinity_become_the_lowest_finite_value(tmp_path):
    values = ramp().astype(np.float64) - 50
    values[1, 1, :3] = np.nan, np.inf, -np.inf
    pixels = read_scan(save_nifti(tmp_path / "a.nii", values)).pixels
    assert np.array_equal(pixels[0], inside(np.where(np.isfinite(values), values, -50)))


def test_other_ways_of_storing_the_same_volume_read_alike(tmp_path):
    content = save_nifti(tmp_path / "plain.nii", ramp()).read_bytes()
    (tmp_path / "unpacked.nii.gz").write_bytes(content)
    (tmp_path / "UPPER.NII.GZ").write_bytes(gzip.compress(content))
    nib.save(nib.Nifti2Image(ramp(), AFFINE), tmp_path / "two.nii")
    big_endian = nib.Nifti1Image(ramp(), AFFINE, nib.Nifti1Header(endianness=">"), dtype="int16")
    big_endian.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"a note"))
    nib.save(big_endian, tmp_path / "big.nii")
    for path in sorted(tmp_path.iterdir()):
        scan = read_scan(path)
        assert np.array_equal(scan.pixels[0], inside(ramp())), path
        write_labels(inside(blocks(1, 2)), scan, tmp_path / "out.nii")
        written = nib.load(tmp_path / "out.nii", mmap=False)
        assert np.array_equal(written.get_fdata(), blocks(1, 2)) and np.array_equal(written.affine, AFFINE)


def test_a_label_map_is_small_repeatable_and_free_of_the_scans_text(tmp_path):
    fields = {
        "descrip": b"Jane Doe",
        "aux_file": b"Jane",
        "db_name": b"Jane",
        "intent_code": 3,
        "scl_slope": 4,
    }
    scan = read_scan(patch_header(save_nifti(tmp_path / "a.nii", ramp()), **fields))
    labels = blocks(205, 820, dtype=np.int64)
    for name in ("one.nii.gz", "two.nii.gz"):
        write_labels(inside(labels), scan, tmp_path / "out" / name)
    one, two = sorted((tmp_path / "out").iterdir())
    assert one.read_bytes() == two.read_bytes() and b"Jane" not in gzip.decompress(one.read_bytes())
    written = nib.load(one)
    assert written.get_data_dtype() == np.uint16 and written.header["intent_code"] == 0
    assert np.array_equal(written.get_fdata(), labels)


def test_a_failed_write_is_a_message_and_leaves_nothing(tmp_path):
    scan = read_scan(save_nifti(tmp_path / "a.nii", ramp()))
    (tmp_path / "out" / "a.nii").mkdir(parents=True)
    with pytest.raises(DataError, match="cannot be written"):
        write_labels(inside(blocks(1)), scan, tmp_path / "out" / "a.nii")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["a.nii"]


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_a_file_cut_anywhere_is_refused_by_name(tmp_path, name):
    path = save_nifti(tmp_path / name, ramp())
    content = path.read_bytes()
    for length in (*range(0, len(content), 23), len(content) - 1):
        path.write_bytes(content[:length])
        with pytest.raises(DataError, match=rf"{name}.*truncated"):
            read_scan(path)


def test_a_changed_byte_fails_the_gzip_checksum(tmp_path):
    content = bytearray(gzip.compress(save_nifti(tmp_path / "a.nii", ramp()).read_bytes(), 0))
    content[-20] ^= 1
    (tmp_path / "a.nii.gz").write_bytes(content)
    with pytest.raises(DataError, match="damaged"):
        read_scan(tmp_path / "a.nii.gz")


def test_any_header_gives_a_finite_scan_or_a_message(tmp_path):
    path = patch_header(save_nifti(tmp_path / "a.nii", ramp()), qform_code=1)
    clean, random = np.frombuffer(path.read_bytes(), np.uint8), np.random.default_rng(0)
    for _ in range(300):
        content = clean.copy()
        content[random.integers(0, 348, 8)] = random.choice([0, 1, 127, 128, 255], 8)
        path.write_bytes(content.tobytes())
        try:
            scan = read_scan(path)
        except DataError as error:
            assert "a.nii" in str(error)
        else:
            assert np.isfinite(scan.pixels).all() and min(scan.geometry.spacing_mm) > 0
            write_labels(np.zeros(scan.geometry.shape, int), scan, tmp_path / "out.nii")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dim": [3, 30000, 30000, 30000, 1, 1, 1, 1]}, "over the limit"),
        ({"dim": [3, 6, 0, 4, 1, 1, 1, 1]}, "holds nothing"),
        ({"dim": [5, 6, 5, 1, 2, 2, 1, 1]}, "both frames and channels"),
        ({"datatype": 32}, "real numbers"),
    ],
)
def test_what_cannot_be_a_scan_is_refused_from_its_header(tmp_path, fields, cause):
    with pytest.raises(DataError, match=cause):
        read_scan(patch_header(save_nifti(tmp_path / "a.nii", ramp()), **fields))


@pytest.mark.parametrize(
    ("name", "cause"),
    [("a.mgz", "MGH is not read"), ("a.DCM", "No such"), ("a", "not read"), ("a.nii", "No such")],
)
def test_other_formats_and_missing_files_are_named(tmp_path, name, cause):
    with pytest.raises(DataError, match=cause):
        read_scan(tmp_path / name)


def test_a_stem_keeps_its_own_dots(tmp_path):
    names = ["1.2.840.nii.gz", "é b.NII", "a.v2.jpeg", "a.seg.nrrd", "plain"]
    assert [stem(tmp_path / name) for name in names] == ["1.2.840", "é b", "a.v2", "a", "plain"]
