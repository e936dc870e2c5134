import bz2
import gzip
import zlib

import numpy as np
import pytest
import SimpleITK
from scans.builders import AFFINE, blocks, inside, is_in_place, noise, ramp, random_affine, save_itk, save_nifti

from graftseg.datasets import open_dataset
from graftseg.runtime.errors import DataError
from graftseg.scans import count_frames, files_of, label_suffix, read_scan, write_labels

VOXELS = ramp().tobytes(order="F")
NRRD = "dimension: 3\nsizes: 6 5 4\nencoding: raw\n"
RAS = "space: RAS\nspace directions: (1.5,0,0) (0,2,0) (0,0,3)\nspace origin: (-10,20,5)\n"
MHA = "NDims = 3\nDimSize = 6 5 4\n"


def nrrd(path, fields, content=VOXELS, newline="\n"):
    path.write_bytes(f"NRRD0005\ntype: short\nendian: little\n{fields}\n".replace("\n", newline).encode() + content)
    return path


def mha(path, fields, content=VOXELS, data="LOCAL"):
    text = f"ObjectType = Image\n{fields}ElementType = MET_SHORT\nElementDataFile = {data}\n"
    path.write_bytes(text.encode() + content)
    return path


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("name", ["a.nrrd", "é b.nhdr", "a.mha", "a.mhd", "a.NRRD", "a.MHA"])
def test_any_grid_is_read_in_place_and_itk_finds_the_label_map_on_it(tmp_path, name, seed):
    affine = random_affine(seed, shear=0.2 * (seed % 3))
    path = save_itk(tmp_path / name, ramp(), affine, compress=seed % 2 == 1, PatientName="Secret")
    scan = read_scan(path)
    assert is_in_place(scan, ramp(), affine)
    out = tmp_path / f"out{label_suffix(path)}"
    write_labels(scan.pixels[0].astype(np.uint16) * 5, scan, out)
    written, original = SimpleITK.ReadImage(out), SimpleITK.ReadImage(save_itk(tmp_path / "b.mha", ramp(), affine))
    assert out.suffix == (".nrrd" if ".n" in name.lower() else ".mha") and b"Secret" not in out.read_bytes()
    assert np.array_equal(SimpleITK.GetArrayFromImage(written), ramp().T * 5) and written.IsSameImageGeometryAs(
        original
    )


@pytest.mark.parametrize("ending", [".nrrd", ".mha", ".nii"])
@pytest.mark.parametrize("source", [".nrrd", ".mha", ".nii"])
@pytest.mark.parametrize("frames", [1, 3])
def test_a_label_map_or_series_keeps_its_place_in_every_other_format(tmp_path, source, ending, frames):
    affine, values = random_affine(1, shear=0.3), ramp(6, 5, 4, frames)
    save = save_nifti if source == ".nii" else save_itk
    scan = read_scan(save(tmp_path / f"a{source}", values if frames > 1 else values[..., 0], affine))
    assert len(scan.frames()) == count_frames(tmp_path / f"a{source}") == frames
    write_labels(scan.pixels.astype(np.uint16), scan, tmp_path / f"out{ending}")
    assert all(is_in_place(read_scan(tmp_path / f"out{ending}"), values[..., t], affine, t) for t in range(frames))


@pytest.mark.parametrize("ending", [".nrrd", ".mha"])
def test_a_fourth_axis_is_frames_and_stays_an_axis(tmp_path, ending):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(ramp(2, 4, 5, 6), isVector=False), tmp_path / f"a{ending}")
    scan = read_scan(tmp_path / f"a{ending}")
    assert scan.may_be_time and np.array_equal(scan.pixels, ramp(2, 4, 5, 6))
    write_labels(scan.pixels.astype(np.uint8), scan, tmp_path / f"out{ending}")
    assert np.array_equal(SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(tmp_path / f"out{ending}")), scan.pixels)


@pytest.mark.parametrize("ending", [".nrrd", ".mha"])
def test_a_flat_file_is_one_slice(tmp_path, ending):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(ramp(5, 6)), tmp_path / f"a{ending}")
    scan = read_scan(tmp_path / f"a{ending}")
    write_labels(scan.pixels[0].astype(np.uint8), scan, tmp_path / f"out{ending}")
    assert np.array_equal(scan.pixels[0, 0], ramp(5, 6))
    assert np.array_equal(SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(tmp_path / f"out{ending}")), ramp(5, 6))


def test_other_ways_of_storing_a_volume_read_alike(tmp_path):
    in_cm = "space: RAS\nspace directions: (.15,0,0) (0,.2,0) (0,0,.3)\nspace origin: (-1,2,.5)\n"
    in_cm += 'space units: "cm" "cm" "cm"\n'
    placed = "Offset = 1 -2 0.5\nElementSpacing = 0.15 0.2 0.3\nTransformMatrix = -1 0 0 0 -1 0 0 0 1\n"
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "v.raw").write_bytes(b"skip" + VOXELS)
    text = " ".join(map(str, ramp().ravel(order="F"))).encode()
    for path in (
        nrrd(tmp_path / "ras.nrrd", NRRD + RAS),
        nrrd(tmp_path / "windows.nrrd", NRRD + "# data file: /x\n" + RAS, newline="\r\n"),
        nrrd(tmp_path / "cm.nrrd", NRRD + in_cm),
        nrrd(tmp_path / "text.nrrd", NRRD.replace("raw", "ascii") + RAS, text),
        nrrd(tmp_path / "skips.nhdr", NRRD + RAS + "byte skip: 4\ndatafile: data/v.raw\n", b""),
        mha(tmp_path / "cm.mha", MHA + placed + "DistanceUnits = cm\n"),
        mha(
            tmp_path / "big.mha",
            MHA + placed + "DistanceUnits = cm\nElementByteOrderMSB = True\n",
            ramp().byteswap().tobytes("F"),
        ),
    ):
        scan = read_scan(path)
        write_labels(scan.pixels[0].astype(np.uint8), scan, out := tmp_path / f"out{label_suffix(path)}")
        assert is_in_place(scan, ramp(), AFFINE) and is_in_place(read_scan(out), ramp(), AFFINE), path.name
    assert files_of(tmp_path / "skips.nhdr") == [tmp_path / "skips.nhdr", tmp_path / "data" / "v.raw"]


def test_a_mask_pairs_across_formats_and_goes_voxel_for_voxel_without_a_position(tmp_path):
    save_itk(tmp_path / "images" / "a.mhd", ramp())
    save_nifti(tmp_path / "labels" / "a.nii.gz", blocks(1, 2), orientation=[[2, -1], [0, 1], [1, -1]])
    save_nifti(tmp_path / "images" / "b.nii", ramp())
    nrrd(tmp_path / "labels" / "b.nrrd", NRRD, blocks(1, 2, dtype=np.int16).tobytes("F"))
    dataset = open_dataset(tmp_path)
    assert [np.array_equal(dataset.load(case)[1].values, inside(blocks(1, 2))) for case in dataset.cases] == [True] * 2


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("name", ["a.nrrd", "a.mha"])
def test_a_file_cut_anywhere_or_with_a_changed_byte_is_refused(tmp_path, name, compress, capfd):
    path = save_itk(tmp_path / name, noise(6, 5, 4), compress=compress)
    whole = path.read_bytes()
    changed = [whole[:-40] + bytes([whole[-40] ^ 1]) + whole[-39:]] if compress else []
    for content in (*(whole[:length] for length in range(0, len(whole), 37)), whole[:-1], *changed):
        path.write_bytes(content)
        with pytest.raises(DataError, match=name):
            read_scan(path)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("target", ["../secret.raw", "{root}/secret.raw", "link.raw", "sub/../../secret.raw"])
def test_a_detached_header_reads_nothing_outside_its_folder(tmp_path, target):
    (tmp_path / "in" / "sub").mkdir(parents=True)
    (tmp_path / "secret.raw").write_bytes(VOXELS)
    (tmp_path / "in" / "link.raw").symlink_to(tmp_path / "secret.raw")
    target = target.format(root=tmp_path)
    for path in (
        nrrd(tmp_path / "in" / "a.nhdr", f"{NRRD}Data File: {target}\n", b""),
        nrrd(tmp_path / "in" / "a.nrrd", f"{NRRD}datafile: {target}\n"),
        mha(tmp_path / "in" / "a.mha", MHA, data=target),
    ):
        with pytest.raises(DataError, match="lies outside its folder"):
            read_scan(path)


def test_what_is_too_large_or_not_read_is_refused_with_its_cause_before_decoding(tmp_path, monkeypatch):
    monkeypatch.setattr(SimpleITK.ImageFileReader, "Execute", lambda _: pytest.fail("decoded"))
    zipped, compressed = NRRD.replace("raw", "gzip"), MHA + "CompressedData = True\n"
    timed = "dimension: 4\nsizes: 6 5 2 2\nencoding: raw\n" + RAS.replace("3)", "3) none")
    for path, cause in {
        nrrd(tmp_path / "a.nrrd", NRRD.replace("6 5 4", "9000 9000 9000")): "over the limit",
        mha(tmp_path / "a.mha", MHA.replace("6 5 4", "9000 9000 9000")): "over the limit",
        nrrd(tmp_path / "b.nrrd", zipped.replace("6 5 4", "1000 1000 1000"), gzip.compress(VOXELS)): "truncated",
        mha(tmp_path / "b.mha", compressed, zlib.compress(VOXELS[:-2])): "truncated",
        nrrd(tmp_path / "c.nrrd", zipped, gzip.compress(bytes(10**6))): "unpacks to more",
        mha(tmp_path / "c.mha", compressed, zlib.compress(bytes(10**6))): "unpacks to more",
        nrrd(tmp_path / "d.nrrd", "dimension: 4\nsizes: 1 1 1 9000000\nencoding: raw\n"): "frames, over the limit",
        nrrd(tmp_path / "e.nrrd", NRRD.replace("raw", "bzip2"), bz2.compress(VOXELS)): "bzip2",
        nrrd(tmp_path / "f.nrrd", NRRD + RAS + 'space units: "in" "in" "in"\n'): "unit of length",
        nrrd(tmp_path / "g.nhdr", NRRD + "data file: s%03d.raw 1 4 1\n"): "several files",
        mha(tmp_path / "g.mhd", MHA, data="LIST"): "several files",
        mha(tmp_path / "j.mha", MHA.replace("3", "93")): "NDims is 93",
        nrrd(tmp_path / "k.nrrd", timed + "kinds: domain domain domain time\n"): "not read .*domain axes",
        nrrd(tmp_path / "l.nrrd", f"# {'x' * 2**22}\n" + NRRD): "within its header",
        mha(tmp_path / "h.mhd", MHA, data="gone.raw"): "gone.raw, is missing",
        mha(tmp_path / "i.mha", "Comment =\nElementDataFile = LOCAL\n" + MHA, data="../x"): "damaged",
        nrrd(tmp_path / "caf\udce9.nrrd", NRRD): "not valid Unicode",
    }.items():
        with pytest.raises(DataError, match=cause):
            read_scan(path)


def test_a_nrrd_placed_by_its_axis_mins_passes_them_on(tmp_path):
    path = nrrd(tmp_path / "a.nrrd", f"{NRRD}spacings: 1.5 2 3\naxis mins: -10 20 5\ncenterings: node node node\n")
    scan = read_scan(path)
    write_labels(scan.pixels[0].astype(np.uint8), scan, tmp_path / "out.nrrd")
    assert SimpleITK.ReadImage(tmp_path / "out.nrrd").GetOrigin() == (-10, 20, 5)
