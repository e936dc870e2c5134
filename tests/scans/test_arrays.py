import nibabel as nib
import numpy as np
import pytest
from scans.builders import ORIENTATIONS, inside, noise, ramp, save_nifti

from graftseg.runtime.errors import DataError
from graftseg.scans import Scan, read_scan, write_labels


def test_an_array_with_spacing_is_taken_as_ras():
    scan = Scan.from_array(ramp(), (1.5, 2, 3))
    assert np.array_equal(scan.pixels[0], inside(ramp())) and scan.geometry.spacing_mm == (3, 2, 1.5)
    assert np.array_equal(scan.to_native(scan.pixels[0]), ramp())


def test_an_array_with_its_affine_is_the_same_scan_as_its_file(tmp_path):
    path = save_nifti(tmp_path / "a.nii", ramp(6, 5, 4, 2), orientation=ORIENTATIONS[29])
    image = nib.load(path)
    scan, from_file = Scan.from_array(image.get_fdata(), affine=image.affine), read_scan(path)
    assert np.array_equal(scan.pixels, from_file.pixels) and scan.geometry.matches(from_file.geometry)
    write_labels(scan.pixels.astype(int), scan, tmp_path / "out.nii")
    assert np.array_equal(read_scan(tmp_path / "out.nii").pixels, scan.pixels)


def test_an_array_without_spacing_is_a_2d_image():
    rgb = noise(5, 7, 3)
    scan = Scan.from_array(np.dstack([rgb, np.full((5, 7), 255)]))
    assert scan.is_2d and np.array_equal(scan.pixels[:, 0], rgb.transpose(2, 0, 1))
    assert np.array_equal(scan.to_native(scan.pixels[1]), rgb[..., 1])


def test_the_callers_array_is_left_alone():
    values = np.array([[np.nan, 1]], np.float32)
    assert Scan.from_array(values).pixels.min() == 1 and np.isnan(values[0, 0])


@pytest.mark.parametrize(
    ("array", "options", "cause"),
    [
        (ramp(6, 6, 6), {}, "give spacing_mm"),
        (ramp(6, 6), {"spacing_mm": (1, 1, 1)}, "A volume is"),
        (ramp(), {"spacing_mm": (1, 0, 1)}, "three positive"),
        (ramp(), {"spacing_mm": 1.0}, "three positive"),
        (ramp(), {"affine": np.zeros((4, 4))}, "independent axes"),
        (np.full((3, 3), np.nan), {}, "NaN"),
        (np.zeros((0, 3)), {}, "holds nothing"),
        ([["a", "b"]], {}, "real numbers"),
    ],
)
def test_a_doubtful_array_is_refused_with_its_cause(array, options, cause):
    with pytest.raises(DataError, match=cause):
        Scan.from_array(array, **options)
