"""Masks of a DICOM series from a tilted gantry, whose grid is sheared."""

import nibabel as nib
import numpy as np
import pytest
import SimpleITK
from scans.builders import is_in_place, ramp, random_affine, save_nifti
from scans.dicom_builders import AXIAL, save_all, slices

from graftseg.runtime.errors import DataError
from graftseg.scans import align, read_raster, read_scan, write_labels


def tilted(mm_per_slice):
    affine = AXIAL.copy()
    affine[1, 2] = mm_per_slice
    return affine


def in_itk(series):
    return SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(series)))


def aligned(path, scan):
    raster = read_raster(path)
    return align(raster.values[0], raster.native, scan, path)


@pytest.mark.parametrize("affine", [tilted(1), tilted(-1.5), tilted(0.02), random_affine(1, shear=0.3)])
def test_the_nifti_mask_lies_on_the_series_in_nibabel_and_in_itk(tmp_path, affine):
    scan, path = read_scan(series := save_all(slices(ramp(), affine), tmp_path / "ct")), tmp_path / "mask.nii.gz"
    write_labels(scan.pixels[0].astype(int), scan, path)
    assert is_in_place(scan, nib.load(path).get_fdata(), nib.load(path).affine)
    mask, image = SimpleITK.ReadImage(path), in_itk(series)
    assert mask.IsSameImageGeometryAs(image, 1e-4, 1e-4)
    assert np.array_equal(SimpleITK.GetArrayFromImage(mask), SimpleITK.GetArrayFromImage(image))


def test_a_mask_from_itk_fits_the_series_and_ours_fits_itks_copy_of_it(tmp_path):
    scan = read_scan(series := save_all(slices(ramp(), tilted(1.5)), tmp_path / "ct"))
    SimpleITK.WriteImage(in_itk(series), tmp_path / "itk.nii")
    assert np.array_equal(aligned(tmp_path / "itk.nii", scan), scan.pixels[0])
    write_labels(scan.pixels[0].astype(int), scan, tmp_path / "ours.nii")
    assert np.array_equal(aligned(tmp_path / "ours.nii", read_scan(tmp_path / "itk.nii")), scan.pixels[0])


def test_a_mask_with_only_the_spacing_of_a_series_is_refused(tmp_path):
    scan = read_scan(save_all(slices(ramp()), tmp_path / "ct"))
    with pytest.raises(DataError, match=r"The mask is .* the image is"):
        aligned(save_nifti(tmp_path / "mask.nii", ramp(), np.diag([1.5, 2, 3, 1])), scan)
