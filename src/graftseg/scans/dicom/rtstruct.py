"""Read and write RT Structure Sets, which hold each structure as closed contours on the slices of a series."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from graftseg.runtime.errors import DataError
from graftseg.scans.dicom import derived
from graftseg.scans.dicom.elements import values
from graftseg.scans.dicom.files import parsing, read_dataset
from graftseg.scans.dicom.frames import Frame
from graftseg.scans.dicom.outlines import Outline, fill, trace
from graftseg.scans.dicom.privacy import without_warnings
from graftseg.scans.geometry import LPS_TO_RAS
from graftseg.scans.limits import MAX_OUTLINE_PIXELS, MAX_STRUCTURES, check_count
from graftseg.scans.scan import Scan
from graftseg.scans.segments import BinaryMask, Segment, StoredSegment, stored_name

if TYPE_CHECKING:
    from pydicom import Dataset

MAX_OFF_SLICE = 0.25
"""A contour may lie this far from the middle of a slice, as a fraction of the gap between slices."""

_CLOSED = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR", "INTERPOLATED_PLANAR")  # The last type is not in the standard.
_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"


def find_segments(path: Path) -> list[StoredSegment]:
    """Return the file's regions. Those with only points or open lines, such as an isocentre, are left out."""
    with parsing(path):
        dataset = read_dataset(path)
        regions = dataset.StructureSetROISequence
        check_count(path, len(regions), "structures", MAX_STRUCTURES)
        contours: dict[int, list[Dataset]] = defaultdict(list)
        for item in dataset.ROIContourSequence:
            contours[int(item.ReferencedROINumber)] += item.get("ContourSequence") or ()
        if "RTROIObservationsSequence" not in dataset and len(contours) < len(regions):
            raise EOFError  # pydicom reads a truncated sequence as a shorter one.
        segments = []
        for region in regions:
            name, own = stored_name(region.get("ROIName"), region.ROINumber), contours[int(region.ROINumber)]
            if closed := [each for each in own if _is_closed(each)]:
                segments.append(StoredSegment(name, functools.partial(_rasterise, name, closed, path)))
        return segments


def check_source(like: Scan, path: Path) -> None:
    """Refuse to write contours for a scan that is not a DICOM volume."""
    derived.source_stack(like, path)
    if like.is_2d:
        raise DataError(f"{path}: contours need a position in the patient, and this image has none. Write SEG.")


@without_warnings()
def encode(segments: Sequence[Segment], like: Scan, path: Path) -> bytes:
    from highdicom.base import SOPClass
    from pydicom.uid import ImplicitVRLittleEndian, RTStructureSetStorage

    stack = derived.source_stack(like, path)
    slices, headers = stack.phases[0], derived.source_headers(stack)
    source = headers[slices[0].path]
    with derived.deriving(stack):
        # With explicit VR, a contour could hold no more than 64 kB.
        dataset = SOPClass(
            source.StudyInstanceUID,
            sop_class_uid=RTStructureSetStorage,
            modality="RTSTRUCT",
            transfer_syntax_uid=ImplicitVRLittleEndian,
            **derived.new_series(),
        )
        dataset.copy_patient_and_study_information(source)
    world = source.FrameOfReferenceUID
    series = _item(
        SeriesInstanceUID=source.SeriesInstanceUID, ContourImageSequence=list(map(_reference, headers.values()))
    )
    study = _item(
        ReferencedSOPClassUID=_STUDY_CLASS,
        ReferencedSOPInstanceUID=source.StudyInstanceUID,
        RTReferencedSeriesSequence=[series],
    )
    regions, contours, observations = [], [], []
    for number, segment in enumerate(segments, start=1):
        name = derived.long_string(segment.name)
        regions.append(
            _item(
                ROINumber=number, ReferencedFrameOfReferenceUID=world, ROIName=name, ROIGenerationAlgorithm="AUTOMATIC"
            )
        )
        contours.append(_item(ReferencedROINumber=number, ROIDisplayColor=list(segment.colour)))
        planes = zip(slices, like.to_volume(segment.mask())[0][..., 0].T, strict=True)
        if found := [_contour(o, frame, headers[frame.path]) for frame, plane in planes for o in trace(plane)]:
            contours[-1].ContourSequence = found
        observations.append(
            _item(ObservationNumber=number, ReferencedROINumber=number, RTROIInterpretedType=None, ROIInterpreter=None)
        )
    dataset.update(
        _item(
            OperatorsName=None,
            FrameOfReferenceUID=world,
            PositionReferenceIndicator=source.get("PositionReferenceIndicator"),
            StructureSetLabel=derived.MAKER,
            StructureSetDate=dataset.InstanceCreationDate,
            StructureSetTime=dataset.InstanceCreationTime,
            ReferencedFrameOfReferenceSequence=[_item(FrameOfReferenceUID=world, RTReferencedStudySequence=[study])],
            StructureSetROISequence=regions,
            ROIContourSequence=contours,
            RTROIObservationsSequence=observations,
            ApprovalStatus="UNAPPROVED",
        )
    )
    return derived.to_bytes(dataset)


def _rasterise(name: str, contours: Sequence[Dataset], path: Path, scan: Scan) -> BinaryMask:
    """Fill a structure's contours on the grid of `scan`, and return its (Z, Y, X) mask."""
    with parsing(path):
        to_index = np.linalg.inv(scan.geometry.affine) @ LPS_TO_RAS
        # A contour that is listed twice must not cancel itself.
        distinct = {points.tobytes(): points for points in map(_points, contours)}
        outlines = [points @ to_index[:3, :3].T + to_index[:3, 3] for points in distinct.values()]
    off_slice = np.max([np.abs(points - points[0].round()).max(axis=0) for points in outlines], axis=0)
    axis = int(off_slice.argmin())
    if scan.is_2d or not off_slice[axis] <= MAX_OFF_SLICE:
        raise DataError(
            f"{path}: the contours of {name!r} do not lie on the slices of the image, {scan.geometry}. "
            "Give the series that they were contoured on."
        )
    mask = np.zeros(scan.geometry.shape, np.bool_)
    planes = np.moveaxis(mask, axis, 0)
    by_slice: dict[int, list[Outline]] = defaultdict(list)
    for points in outlines:
        by_slice[round(points[0, axis])].append(np.delete(points, axis, axis=1))
    is_near = False
    for index in by_slice.keys() & range(len(planes)):
        own = by_slice[index]
        length = sum(np.abs(outline - np.roll(outline, 1, axis=0)).sum() for outline in own)
        check_count(path, int(length), f"pixels of contour on one slice of {name!r}", MAX_OUTLINE_PIXELS)
        planes[index] = fill(own, planes.shape[1:])
        is_near |= any(((outline > -1) & (outline < planes.shape[1:])).all(axis=1).any() for outline in own)
    if not is_near and not mask.any():
        raise DataError(
            f"{path}: the contours of {name!r} do not overlap the image in world space, {scan.geometry}. "
            "Give the series that they were contoured on, or leave this structure out in dataset.json."
        )
    return mask


def _is_closed(contour: Dataset) -> bool:
    is_empty = contour.get("NumberOfContourPoints") == 0 and not values(contour, "ContourData")
    return not is_empty and contour.ContourGeometricType in _CLOSED


def _points(contour: Dataset) -> NDArray[np.float64]:
    """Return a contour's points as (N, 3) coordinates in LPS."""
    points = np.array(values(contour, "ContourData"), np.float64).reshape(-1, 3)
    if not np.isfinite(points).all() or len(points) < int(contour.get("NumberOfContourPoints") or 1):
        raise ValueError("a contour is cut short, or not made of numbers")
    return points


def _contour(outline: Outline, frame: Frame, header: Dataset) -> Dataset:
    """Make a contour in the plane that the slice itself states, so that rounding cannot move it off the slice."""
    to_lps = LPS_TO_RAS @ frame.affine(frame.normal)
    points = outline[:, ::-1] @ to_lps[:3, :2].T + to_lps[:3, 3]
    image = _reference(header)
    if int(header.get("NumberOfFrames") or 1) > 1:
        image.ReferencedFrameNumber = frame.index + 1
    return _item(
        ContourImageSequence=[image],
        ContourGeometricType=_CLOSED[0],
        NumberOfContourPoints=len(points),
        ContourData=(points.round(4) + 0.0).ravel().tolist(),
    )


def _reference(header: Dataset) -> Dataset:
    return _item(ReferencedSOPClassUID=header.SOPClassUID, ReferencedSOPInstanceUID=header.SOPInstanceUID)


def _item(**elements: Any) -> Dataset:
    from pydicom import Dataset

    item = Dataset()
    for keyword, value in elements.items():
        setattr(item, keyword, value)
    return item
