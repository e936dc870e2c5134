import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
import SimpleITK
from scans.builders import AFFINE, ORIENTATIONS, noise, patch_header, ramp, random_affine, save_itk, save_nifti

from graftseg.runtime.errors import DataError
from graftseg.scans import read_scan, scan_of_image, write_labels


def assert_same(scan, other):
    assert np.array_equal(scan.pixels, other.pixels) and scan.geometry.matches(other.geometry)
    assert (scan.is_2d, scan.may_be_time) == (other.is_2d, other.may_be_time)


def own_values(scan):
    """Return the scan's values as a label map, frame by frame if it has frames."""
    return (scan.pixels if scan.may_be_time else scan.pixels[0]).astype(int)


@pytest.mark.parametrize("shape", [(6, 5), (6, 5, 4), (6, 5, 4, 1), (6, 5, 4, 3)])
@pytest.mark.parametrize("kind", [nib.Nifti1Image, nib.Nifti2Image, nib.Nifti1Pair])
def test_a_nibabel_image_is_the_same_scan_as_its_file(tmp_path, shape, kind):
    image = kind(ramp(*shape), random_affine(3))
    scan = scan_of_image(image)
    nib.save(image, tmp_path / "a.nii")
    assert_same(scan, read_scan(tmp_path / "a.nii"))
    assert np.array_equal(scan.to_native(own_values(scan)), image.get_fdata())
    write_labels(own_values(scan), scan, tmp_path / "mask.nii.gz")
    mask = nib.load(tmp_path / "mask.nii.gz")
    assert np.array_equal(mask.get_fdata(), image.get_fdata()) and np.allclose(mask.affine, image.affine, atol=1e-4)


@pytest.mark.parametrize(
    "fields", [{"scl_slope": 0.3, "scl_inter": -1024}, {"xyzt_units": 1}, {"sform_code": 0, "qform_code": 0}]
)
def test_a_loaded_nibabel_image_keeps_its_scaling_and_units(tmp_path, fields):
    path = patch_header(save_nifti(tmp_path / "a.nii", ramp(), orientation=ORIENTATIONS[29]), **fields)
    assert_same(scan_of_image(nib.load(path)), read_scan(path))


def test_changes_to_a_nibabel_image_count_as_they_would_when_it_is_saved(tmp_path):
    image = nib.Nifti1Image(ramp(), np.eye(4))
    image.affine[:] = AFFINE
    image.header.set_slope_inter(2, -7)
    header, scan = image.header.binaryblock, scan_of_image(image)
    assert image.header.binaryblock == header
    nib.save(image, tmp_path / "a.nii")
    assert_same(scan, read_scan(tmp_path / "a.nii"))


@pytest.mark.parametrize("kind", [nib.MGHImage, nib.AnalyzeImage])
def test_a_nibabel_image_of_another_format_is_placed_by_its_affine(tmp_path, kind):
    affine = random_affine(1)
    assert_same(scan_of_image(kind(ramp(), affine)), read_scan(save_nifti(tmp_path / "a.nii", ramp(), affine)))


def test_a_mask_never_overwrites_the_file_of_a_nibabel_image(tmp_path):
    scan = scan_of_image(nib.load(path := save_nifti(tmp_path / "a.nii", ramp())))
    with pytest.raises(DataError, match="overwrite this input"):
        write_labels(own_values(scan), scan, path)


def test_a_nibabel_image_whose_file_is_cut_short_is_refused(tmp_path):
    image = nib.load(path := save_nifti(tmp_path / "a.nii", ramp()))
    path.write_bytes(path.read_bytes()[:400])
    with pytest.raises(DataError, match=r"a\.nii: .*truncated"):
        scan_of_image(image)


def itk_image(kind, tmp_path):
    volume = SimpleITK.ReadImage(save_itk(tmp_path / "volume.mha", ramp(), random_affine(5)))
    if kind == "slice":
        flat = SimpleITK.GetImageFromArray(ramp(5, 6))
        flat.SetSpacing((0.5, 2))
        flat.SetOrigin((7, -3))
        SimpleITK.WriteImage(flat, tmp_path / "slice.mha")
        return SimpleITK.ReadImage(tmp_path / "slice.mha")
    join = {"volume": lambda first, _: first, "vector": SimpleITK.Compose, "frames": SimpleITK.JoinSeries}[kind]
    return join(volume, volume + 1)


@pytest.mark.parametrize("kind", ["slice", "volume", "vector", "frames"])
def test_a_simpleitk_image_is_the_same_scan_as_its_file(tmp_path, kind):
    image = itk_image(kind, tmp_path)
    scan, array = scan_of_image(image), SimpleITK.GetArrayFromImage(image)
    SimpleITK.WriteImage(image, tmp_path / "a.mha")
    assert_same(scan, read_scan(tmp_path / "a.mha"))
    assert np.array_equal(scan.to_native(own_values(scan)), array)
    first = {"vector": array[..., 0], "frames": array[0]}.get(kind, array)
    assert np.array_equal(scan.to_native(scan.pixels[0]), first)
    for name in ("mask.nii.gz", "mask.nrrd", "mask.mha"):
        write_labels(own_values(scan), scan, tmp_path / name)
        assert_same(scan, read_scan(tmp_path / name))


@pytest.mark.parametrize("shape", [(5, 7), (5, 7, 3)])
def test_a_flat_simpleitk_image_is_2d_and_its_mask_lies_on_it(tmp_path, shape):
    image = SimpleITK.GetImageFromArray(noise(*shape), isVector=len(shape) == 3)
    SimpleITK.WriteImage(image, tmp_path / "a.png")
    image.SetSpacing((0.25, 0.5))
    image.SetOrigin((3, -4))
    scan, first = scan_of_image(image), np.atleast_3d(noise(*shape))[..., 0]
    assert_same(scan, read_scan(tmp_path / "a.png"))
    assert np.array_equal(scan.to_native(scan.pixels[0]), first)
    write_labels(own_values(scan), scan, tmp_path / "mask.nii")
    mask = SimpleITK.ReadImage(tmp_path / "mask.nii")[:, :, 0]
    assert np.array_equal(SimpleITK.GetArrayFromImage(mask), first) and mask.IsSameImageGeometryAs(image)


def test_a_dicom_image_with_no_position_is_a_2d_image_in_simpleitk_too(tmp_path):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(noise(5, 7)), tmp_path / "a.dcm")
    image = SimpleITK.ReadImage(tmp_path / "a.dcm")
    scan = scan_of_image(image)
    assert_same(scan, read_scan(tmp_path / "a.dcm"))
    assert np.array_equal(scan.to_native(scan.pixels[0]), SimpleITK.GetArrayFromImage(image))


def test_the_callers_image_is_left_alone():
    values = np.array([[[np.nan, 1]]], np.float32)
    for image in (nib.Nifti1Image(values, np.diag([-1, -1, 1, 1])), SimpleITK.GetImageFromArray(values)):
        assert scan_of_image(image).pixels.min() == 1
    assert np.isnan(values[0, 0, 0]) and np.isnan(image[0, 0, 0])


def test_complex_values_are_refused():
    values = ramp().astype(np.complex64)
    for image in (nib.Nifti1Image(values, AFFINE), SimpleITK.GetImageFromArray(values)):
        with pytest.raises(DataError, match="real numbers"):
            scan_of_image(image)


def test_any_other_object_is_no_image_and_imports_neither_package():
    script = """
import sys
from graftseg.scans import scan_of_image
assert scan_of_image([[1]]) is None and not {"nibabel", "SimpleITK"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert scan_of_image(ramp()) is None
