"""Write a result in the format that its file's ending names, as a label map or as named segments."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graftseg.runtime.errors import DataError
from graftseg.runtime.files import write_atomically
from graftseg.scans import image2d, metaimage, nifti, nrrd, slicer
from graftseg.scans.dicom import derived, rtstruct, seg_writing
from graftseg.scans.dicom.series import RTSTRUCT_ENDING, SEG_ENDING
from graftseg.scans.formats import SLICER_ENDING, Source, ending, is_2d_name
from graftseg.scans.scan import Scan
from graftseg.scans.segments import Segment

PROBABILITY_SCALE = 255
"""This value stands for a probability of 1, where probabilities are kept in one byte each."""

ENCODERS: dict[str, Callable[[NDArray[Any], Scan, Path], bytes]] = {
    ".nii": nifti.encode,
    ".nii.gz": nifti.encode,
    ".nrrd": nrrd.encode,
    ".mha": metaimage.encode,
    ".png": image2d.encode,
}
SEGMENT_ENCODERS: dict[str, Callable[[Sequence[Segment], Scan, Path], bytes]] = {
    SLICER_ENDING: slicer.encode,
    SEG_ENDING: seg_writing.encode,
    RTSTRUCT_ENDING: rtstruct.encode,
}
FORMAT_ENDINGS = {
    "nifti": ".nii.gz",
    "png": ".png",
    "seg": SEG_ENDING,
    "rtstruct": RTSTRUCT_ENDING,
    "slicer": SLICER_ENDING,
}
_SOURCE_CHECKS: dict[str, Callable[[Scan, Path], object]] = {
    ".png": image2d.check_source,
    SEG_ENDING: derived.source_stack,
    RTSTRUCT_ENDING: rtstruct.check_source,
}
_ATTACHED = {".nhdr": ".nrrd", ".seg.nhdr": ".nrrd", SLICER_ENDING: ".nrrd", ".mhd": ".mha"}


def label_suffix(source: Source) -> str:
    """Return the ending for this scan's label map. A volume keeps its format, DICOM gets NIfTI, and a 2D image PNG."""
    own = _ATTACHED.get(ending(source), ending(source))
    return own if own in ENCODERS else ".png" if own and is_2d_name(source.name) else ".nii.gz"


def is_segments_name(path: Path) -> bool:
    """Return whether a file of this name is written with `write_segments`."""
    return ending(path) in SEGMENT_ENCODERS


def check_writable(like: Scan, path: Path) -> None:
    """Refuse a file that no result of this scan could be written to."""
    if ending(path) not in (*ENCODERS, *SEGMENT_ENCODERS):
        endings = ", ".join([*ENCODERS, *SEGMENT_ENCODERS])
        raise DataError(f"{path}: results are written as {endings}. Use one of these endings.")
    with contextlib.suppress(OSError):
        if any(path.samefile(file) for file in like.files):
            raise DataError(f"{path}: a mask would overwrite this input. Choose another name.")
    if check := _SOURCE_CHECKS.get(ending(path)):
        check(like, path)


def write_labels(labels: NDArray[Any], like: Scan, path: Path) -> None:
    """Write a label map (Z, Y, X) or (T, Z, Y, X) atomically, on the native grid of the scan `like`."""
    check_writable(like, path)
    if labels.dtype.kind not in "biu" or labels.min() < 0 or labels.shape[-3:] != like.geometry.shape:
        raise ValueError(f"expected whole numbers from 0 up, on the grid {like.geometry.shape}")
    smallest = labels.astype(np.min_scalar_type(int(labels.max())), copy=False)
    write_atomically(ENCODERS[ending(path)](smallest, like, path), path)


def write_probabilities(probabilities: NDArray[np.uint8], like: Scan, path: Path) -> None:
    """Write probabilities that are scaled to bytes: as they are in a PNG, or in NIfTI with a slope for 0 to 1."""
    if ending(path) == ".png":
        write_atomically(image2d.encode(probabilities, like, path), path)
    else:
        write_atomically(nifti.encode(probabilities, like, path, 1 / PROBABILITY_SCALE), path)


def write_segments(segments: Sequence[Segment], like: Scan, path: Path) -> None:
    """Write segments atomically as a Slicer segmentation, a DICOM SEG or an RTSTRUCT."""
    check_writable(like, path)
    write_atomically(SEGMENT_ENCODERS[ending(path)](segments, like, path), path)
