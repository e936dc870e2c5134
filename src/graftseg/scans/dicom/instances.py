"""Describe one DICOM file, and what it belongs to, from its header alone."""

import hashlib
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Literal

from graftseg.runtime.errors import DataError
from graftseg.runtime.files import regular
from graftseg.scans.dicom.elements import numbers, text, values
from graftseg.scans.dicom.files import parsing, read_from
from graftseg.scans.dicom.frames import Frame, read_frames
from graftseg.scans.dicom.pixel_data import Compressed, Uncompressed, locate

if TYPE_CHECKING:
    from pydicom import Dataset

Kind = Literal["slice", "2d", "ancillary", "SEG", "RTSTRUCT"]
"""A slice is part of a volume, and a 2D image stands alone. An ancillary image is a localiser or a screen capture."""

_IDENTIFYING_GROUP = 8
_STORAGE = "1.2.840.10008.5.1.4.1.1."
_SEGMENT_CLASSES: dict[str, Kind] = {f"{_STORAGE}66.4": "SEG", f"{_STORAGE}66.7": "SEG", f"{_STORAGE}481.3": "RTSTRUCT"}
_NO_IMAGE_CLASSES = (f"{_STORAGE}481.2", f"{_STORAGE}4.2")  # A dose and a spectrum have rows and columns too.
_SECONDARY_CAPTURE = f"{_STORAGE}7"
_SLICE_MODALITIES = ("CT", "MR", "PT")
_SPACING_KEYWORDS = ("SpacingBetweenSlices", "PixelSpacing", "ImagerPixelSpacing")
_REFERENCE_SEQUENCES = ("ReferencedSeriesSequence", "ReferencedFrameOfReferenceSequence")
_FRAME_OF_REFERENCE = slice(0x00200052, 0x00200053)
_REFERENCE_KEYWORDS = ("ReferencedSOPInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")


@dataclass(frozen=True, slots=True)
class Instance:
    """The facts about one DICOM file that are needed to sort it into a series and to decode it.

    `uids` are those of the instance, its series and its frame of reference. `references` are the UIDs of the same three
    kinds that a file of segments refers to. `patient` is a digest of the patient's ID. `fault` says why the file cannot
    be read, if it cannot. `is_plain` means that it has one frame, which ITK reads and rescales correctly.
    """

    path: Path
    kind: Kind = "2d"
    uids: tuple[str, str, str] = ("", "", "")
    study: str = ""
    patient: str = ""
    series_number: int | None = None
    number: int | None = None
    frames: tuple[Frame, ...] = ()
    samples: int = 1
    is_plain: bool = True
    references: tuple[frozenset[str], ...] = ()
    fault: str | None = None
    pixels: Uncompressed | Compressed | None = None
    modality: str = ""

    @property
    def series(self) -> str:
        return self.uids[1]


def read_instance(path: Path) -> Instance | None:
    """Describe a file, or return None if it has neither an image nor segments, as with DICOMDIR, a report or a plan."""
    try:
        with parsing(path), regular(path).open("rb") as file:
            return _described(read_from(file, path, stop_before_pixels=True), path, file)
    except DataError as error:
        return Instance(path, fault=str(error))


def _described(dataset: Dataset, path: Path, file: BinaryIO) -> Instance | None:
    sop_class = dataset.get("SOPClassUID") or dataset.file_meta.MediaStorageSOPClassUID
    if all(tag.group == _IDENTIFYING_GROUP for tag in dataset.keys()):  # noqa: SIM118 (iterating it would parse them)
        raise EOFError  # The file is cut so short that not even its class can be trusted.
    frames: tuple[Frame, ...] = ()
    kind, fault = _SEGMENT_CLASSES.get(sop_class), None
    if kind is None:
        if sop_class in _NO_IMAGE_CLASSES or ("Rows" not in dataset and "Image Storage" not in sop_class.name):
            return None
        try:
            with parsing(path):
                frames = _image_frames(dataset, path, os.fstat(file.fileno()).st_size - file.tell())
        except DataError as error:
            fault = str(error)
        kind = _image_kind(dataset, frames, sop_class.startswith(_SECONDARY_CAPTURE))
    own, series, world = (text(dataset, f"{of}UID") for of in ("SOPInstance", "SeriesInstance", "FrameOfReference"))
    photometric, patient = text(dataset, "PhotometricInterpretation"), text(dataset, "PatientID")
    has_no_spacing = 0 in numbers(dataset, *_SPACING_KEYWORDS)
    return Instance(
        path,
        kind,
        (own, series, world),
        text(dataset, "StudyInstanceUID"),
        patient and hashlib.sha256(patient.encode(errors="replace")).hexdigest()[:12],
        _whole_number(dataset, "SeriesNumber"),
        _whole_number(dataset, "InstanceNumber"),
        frames,
        3 if photometric == "PALETTE COLOR" else int(dataset.get("SamplesPerPixel") or 1),
        "NumberOfFrames" not in dataset and photometric != "MONOCHROME1" and not has_no_spacing,
        _references(dataset) if kind in ("SEG", "RTSTRUCT") else (),
        fault,
        locate(dataset, file, len(frames) * math.prod(frames[0].shape)) if frames else None,
        text(dataset, "Modality"),
    )


def _image_frames(dataset: Dataset, path: Path, bytes_left: int) -> tuple[Frame, ...]:
    if "MOSAIC" in values(dataset, "ImageType"):
        raise DataError(f"{path}: it is a mosaic, with its slices side by side. Convert it with dcm2niix.")
    frames = read_frames(dataset, path)
    syntax = dataset.file_meta.get("TransferSyntaxUID")
    if syntax is None or not (syntax.is_compressed or syntax.is_deflated):
        samples = 2 if text(dataset, "PhotometricInterpretation") == "YBR_FULL_422" else dataset.get("SamplesPerPixel")
        expected = len(frames) * math.prod(frames[0].shape) * (samples or 1) * dataset.BitsAllocated // 8
        if bytes_left < expected:
            raise DataError(f"{path}: truncated, with {bytes_left:,} of {expected:,} bytes. Copy it again.")
    is_cine = "FrameTime" in dataset or "FrameTimeVector" in dataset
    if (
        len(frames) > 1
        and not is_cine
        and not (frames[0].has_position and "PerFrameFunctionalGroupsSequence" in dataset)
    ):
        raise DataError(f"{path}: it gives neither positions nor times for its frames. Convert it to NIfTI.")
    return frames


def _image_kind(dataset: Dataset, frames: tuple[Frame, ...], is_capture: bool) -> Kind:
    if "LOCALIZER" in values(dataset, "ImageType"):
        return "ancillary"
    if frames[0].has_position if frames else "ImagePositionPatient" in dataset:
        return "slice"
    if is_capture:
        return "ancillary"
    return "slice" if text(dataset, "Modality") in _SLICE_MODALITIES else "2d"


def _whole_number(dataset: Dataset, keyword: str) -> int | None:
    return next(map(int, numbers(dataset, keyword)), None)


def _references(dataset: Dataset) -> tuple[frozenset[str], ...]:
    items = (item for keyword in _REFERENCE_SEQUENCES for item in dataset.get(keyword) or ())
    elements = [*(element for item in items for element in item.iterall()), *dataset[_FRAME_OF_REFERENCE]]
    return tuple(frozenset(str(e.value) for e in elements if e.keyword == k and e.value) for k in _REFERENCE_KEYWORDS)
