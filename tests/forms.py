"""One scan in each form in which users bring it. Each takes int16 (X, Y, Z) values, their affine and a folder."""

import nibabel as nib
import numpy as np
from pydicom import uid
from scans.builders import patch_header, save_itk, save_nifti
from scans.dicom_builders import enhanced, recoded, save_all, slices

from graftseg.scans import align, read_raster

TURNED = [[2, -1], [0, 1], [1, -1]]


def _reoriented(values, affine, orientation):
    image = nib.Nifti1Image(values, affine).as_reoriented(np.array(orientation))
    return np.asarray(image.dataobj), image.affine


def _series(syntax=uid.ExplicitVRLittleEndian, orientation=((0, 1), (1, 1), (2, 1)), joined=False):
    def write(values, affine, folder):
        values, affine = _reoriented(values, affine, orientation)
        datasets = slices((values + 1024).astype(np.uint16), affine, RescaleIntercept=-1024)
        return save_all([recoded(each, syntax) for each in ([enhanced(datasets)] if joined else datasets)], folder)

    return write


def _rescaled(values, affine, folder):
    datasets = []
    for k, dataset in enumerate(slices(values, affine)):
        dataset.PixelData = ((values[..., k].T + k) * (1 + k % 2)).astype("<i2").tobytes()
        dataset.RescaleSlope, dataset.RescaleIntercept = 1 / (1 + k % 2), -k
        datasets.append(dataset)
    return save_all(datasets, folder)


def _jittered(values, affine, folder):
    datasets = slices(values, affine)
    for dataset in datasets:
        dataset.ImagePositionPatient = np.round(dataset.ImagePositionPatient, 1).tolist()
    return save_all(datasets, folder)


def _in_metres(values, affine, folder):
    return patch_header(save_nifti(folder / "a.nii", values, np.diag([1e-3] * 3 + [1]) @ affine), xyzt_units=1)


FORMS = {
    "NIfTI, other axis order": lambda v, a, folder: save_nifti(folder / "a.nii.gz", v, a, TURNED),
    "NIfTI, in metres": _in_metres,
    "NIfTI, scl_slope": lambda v, a, folder: patch_header(save_nifti(folder / "a.nii", 2 * v, a), scl_slope=0.5),
    "NIfTI, (X, Y, Z, 1)": lambda v, a, folder: save_nifti(folder / "a.nii", v[..., None], a),
    "NRRD": lambda v, a, folder: save_itk(folder / "a.nrrd", *_reoriented(v, a, TURNED), compress=True),
    "NRRD, detached": lambda v, a, folder: save_itk(folder / "a.nhdr", v, a),
    "MetaImage, upper case": lambda v, a, folder: save_itk(folder / "a.MHA", v, a, compress=True),
    "MetaImage, detached": lambda v, a, folder: save_itk(folder / "a.mhd", *_reoriented(v, a, TURNED)),
    "DICOM": _series(),
    "DICOM, rows and slices reversed": _series(orientation=[[0, 1], [1, -1], [2, -1]]),
    "DICOM, sagittal": _series(orientation=TURNED),
    "DICOM, rounded positions": _jittered,
    "DICOM, rescaled per slice": _rescaled,
    "DICOM, MONOCHROME1": lambda v, a, f: save_all(slices(-1 - v, a, PhotometricInterpretation="MONOCHROME1"), f),
    "DICOM, enhanced": _series(joined=True),
    "DICOM, JPEG Lossless": _series(uid.JPEGLosslessSV1),
    "DICOM, JPEG 2000": _series(uid.JPEG2000Lossless),
    "DICOM, JPEG-LS": _series(uid.JPEGLSLossless),
    "DICOM, RLE": _series(uid.RLELossless),
    "DICOM, JPEG 2000, lossy": _series(uid.JPEG2000),
}


def least_dice(form):
    return 97 if "lossy" in form else 99


def on_grid(path, scan):
    """Read a label map, and resample it in world space to the grid of another scan."""
    raster = read_raster(path)
    return align(raster.values[0], raster.native, scan, path)
