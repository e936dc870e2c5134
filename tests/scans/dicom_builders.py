"""Small DICOM files, built from the standard's own rules. Arrays are (column, row, slice) with an RAS affine."""

import copy
import io
import tempfile
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK
from PIL import Image
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate
from scans.builders import random_affine

LPS = np.diag([-1.0, -1, 1, 1])
AXIAL = LPS @ np.array([[1.5, 0, 0, -10], [0, 2, 0, 20], [0, 0, 3, 5], [0, 0, 0, 1]])
PATIENT = {"PatientName": "Prüfling^Secret", "PatientID": "SECRET-ID", "PatientBirthDate": "19470311"}
CT_TAGS = {"PatientSex": "O", "StudyDate": "20200102", "StudyTime": "101010", "StudyID": "7", "AccessionNumber": "8"}
CT_TAGS |= dict.fromkeys(("ReferringPhysicianName", "PositionReferenceIndicator", "Manufacturer", "KVP"), "")
CT_TAGS |= {"PatientPosition": "HFS", "BodyPartExamined": "ABDOMEN", "AcquisitionNumber": 1}
PATIENT_POSITIONS = {
    "supine": AXIAL,
    "columns to anterior": AXIAL * [1, -1, 1, 1],
    "feet first": AXIAL * [-1, 1, -1, 1],
    "prone": AXIAL * [-1, -1, 1, 1],
    "sagittal": AXIAL[:, [1, 2, 0, 3]],
    "oblique": random_affine(0),
}


def item(**elements) -> Dataset:
    dataset = Dataset()
    dataset.update(elements)
    return dataset


def instance(sop_class: str, **elements) -> Dataset:
    common = {"SpecificCharacterSet": "ISO_IR 100", "StudyInstanceUID": "2.25.1", "SeriesInstanceUID": new_uid()}
    dataset = item(SOPClassUID=sop_class, SOPInstanceUID=new_uid(), **PATIENT | CT_TAGS | common | elements)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return dataset


def new_uid() -> str:
    return uid.generate_uid(prefix=None)


def image(pixels: np.ndarray, sop_class: str = uid.CTImageStorage, **elements) -> Dataset:
    """Make an image of (rows, columns) pixels that has no position."""
    dataset = instance(sop_class, **elements)
    photometric = elements.get("PhotometricInterpretation", "MONOCHROME2")
    bits = elements.get("BitsStored", 8 * pixels.itemsize)
    dataset.set_pixel_data(np.ascontiguousarray(pixels), photometric, bits, generate_instance_uid=False)
    return dataset


def slices(values: np.ndarray, affine: np.ndarray = AXIAL, **elements) -> list[Dataset]:
    lps = LPS @ affine
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    shared = {
        "Modality": "CT",
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "SeriesInstanceUID": new_uid(),
        "FrameOfReferenceUID": "2.25.2",
        "SeriesNumber": 2,
        "ImageOrientationPatient": _decimals((lps[:3, :2] / spacing[:2]).T.ravel()),
        "PixelSpacing": _decimals(spacing[1::-1]),
        "SliceThickness": _decimals(spacing)[2],
        "RescaleSlope": 1,
        "RescaleIntercept": 0,
    }
    return [
        image(plane, InstanceNumber=k + 1, ImagePositionPatient=_decimals(lps[:3] @ [0, 0, k, 1]), **shared | elements)
        for k, plane in enumerate(values.T)
    ]


def enhanced(datasets: list[Dataset]) -> Dataset:
    """Join slices as the frames of one enhanced file, in this order."""
    whole = copy.deepcopy(datasets[0])
    whole.SOPClassUID = uid.EnhancedCTImageStorage
    whole.NumberOfFrames, whole.PixelData = len(datasets), b"".join(each.PixelData for each in datasets)

    def moved(source, *keywords):
        for keyword in keywords:
            whole.pop(keyword, None)
        return [item(**{keyword: source.get(keyword) for keyword in keywords})]

    whole.SharedFunctionalGroupsSequence = [
        item(
            PixelMeasuresSequence=moved(datasets[0], "PixelSpacing", "SliceThickness"),
            PlaneOrientationSequence=moved(datasets[0], "ImageOrientationPatient"),
        )
    ]
    whole.PerFrameFunctionalGroupsSequence = [
        item(
            PlanePositionSequence=moved(each, "ImagePositionPatient"),
            PixelValueTransformationSequence=moved(each, "RescaleSlope", "RescaleIntercept"),
            FrameContentSequence=moved(each, "TemporalPositionIndex"),
        )
        for each in datasets
    ]
    return whole


def recoded(dataset: Dataset, syntax: str) -> Dataset:
    if syntax in (uid.RLELossless, uid.JPEGLSLossless):
        dataset.compress(syntax, generate_instance_uid=False)
    elif syntax == uid.JPEGLosslessSV1:
        with tempfile.TemporaryDirectory() as folder:
            path, pixels = f"{folder}/a.dcm", SimpleITK.GetImageFromArray(dataset.pixel_array)
            SimpleITK.WriteImage(pixels, path, useCompression=True, compressor="JPEG")
            written = pydicom.dcmread(path)
        assert written.file_meta.TransferSyntaxUID == syntax
        dataset["PixelData"] = written["PixelData"]
    elif syntax in (uid.JPEG2000Lossless, uid.JPEG2000, uid.JPEGBaseline8Bit):
        stream, image = io.BytesIO(), Image.fromarray(dataset.pixel_array)
        lossy = {"irreversible": True, "quality_mode": "dB", "quality_layers": [85]} if syntax == uid.JPEG2000 else {}
        if syntax == uid.JPEGBaseline8Bit:
            image.save(stream, "JPEG", subsampling="4:2:2")
            dataset.PhotometricInterpretation = "YBR_FULL_422"
        else:
            image.save(stream, "JPEG2000", no_jp2=True, **lossy)
        dataset.PixelData = encapsulate([stream.getvalue()])
        dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OB", True
    elif syntax == uid.ExplicitVRBigEndian:
        dataset.PixelData = dataset.pixel_array.byteswap().tobytes()
    dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def save(dataset: Dataset, path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def save_all(datasets: list[Dataset], folder: Path, prefix: str = "IM") -> Path:
    """Save files with no ending, and under names that say nothing of their order."""
    for dataset, number in zip(datasets, np.random.default_rng(0).permutation(len(datasets)), strict=True):
        save(dataset, folder / f"{prefix}{number}")
    return folder


def structure_set(series: list[Dataset], regions: dict[str, list], kind: str = "CLOSED_PLANAR") -> Dataset:
    """Each region is a list of contours of (x, y, z) points in LPS."""
    study = item(RTReferencedSeriesSequence=[item(SeriesInstanceUID=series[0].SeriesInstanceUID)])

    def contour(points):
        shape = kind if len(points) > 1 else "POINT"
        return item(ContourGeometricType=shape, NumberOfContourPoints=len(points), ContourData=_decimals(points))

    return instance(
        uid.RTStructureSetStorage,
        Modality="RTSTRUCT",
        ReferencedFrameOfReferenceSequence=[
            item(FrameOfReferenceUID=series[0].FrameOfReferenceUID, RTReferencedStudySequence=[study])
        ],
        StructureSetROISequence=[item(ROINumber=3 * n, ROIName=name) for n, name in enumerate(regions)],
        ROIContourSequence=[
            item(ReferencedROINumber=3 * n, ContourSequence=list(map(contour, contours)))
            for n, contours in reversed(list(enumerate(regions.values())))
        ],
        RTROIObservationsSequence=[],
    )


def box(columns: tuple[float, float], rows: tuple[float, float], k: float, affine: np.ndarray = AXIAL) -> np.ndarray:
    """Return the contour of a rectangle, given in a series' indices."""
    corners = [(columns[i], rows[j], k, 1) for i, j in ((0, 0), (1, 0), (1, 1), (0, 1))]
    return np.array(corners) @ (LPS @ affine)[:3].T


def segmentation(series: list[Dataset], masks: dict[str, np.ndarray], kind: str = "BINARY", affine=None) -> Dataset:
    """By highdicom: on the series' own grid, or on that of `affine`."""
    import highdicom
    from pydicom.sr.codedict import codes

    pixels = np.stack([mask.T for mask in masks.values()], -1)
    if affine is not None:
        numbers = {"SegmentNumber": list(range(1, len(masks) + 1))}
        world = series[0].FrameOfReferenceUID
        pixels = highdicom.Volume(pixels, (LPS @ affine)[:, [2, 1, 0, 3]], "PATIENT", world, channels=numbers)
    described = [
        highdicom.seg.SegmentDescription(number, name, codes.SCT.Tissue, codes.SCT.Tissue, "MANUAL")
        for number, name in enumerate(masks, start=1)
    ]
    return highdicom.seg.Segmentation(series, pixels, kind, described, new_uid(), 9, new_uid(), 1, "a", "b", "c", "d")


def _decimals(values) -> list[float]:
    return (np.round(values, 6) + 0.0).ravel().tolist()
