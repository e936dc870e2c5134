"""The parts that writing a SEG and an RTSTRUCT share. Both refer to the patient, study and images of their scan."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graftseg.runtime.errors import DataError
from graftseg.scans.dicom.files import parsing, read_dataset
from graftseg.scans.dicom.stacking import Stack
from graftseg.scans.scan import Scan

if TYPE_CHECKING:
    from pydicom import Dataset

MAKER = "graftseg"
NOTICE = "graftseg, for research only"
_SERIES_NUMBER = 9000
_LONGEST_TEXT_BYTES = 64
# The standard lets these elements be empty but not absent, yet anonymisers remove them.
_MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime"),
)


def source_stack(like: Scan, path: Path) -> Stack:
    """Return the DICOM slices that a scan was read from. Any other scan is refused."""
    if not isinstance(like.native.header, Stack):
        raise DataError(f"{path}: it must refer to DICOM images, and the scan is not DICOM. Write NIfTI or Slicer.")
    return like.native.header


def source_headers(stack: Stack) -> dict[Path, Dataset]:
    """Return the header of each file of the first phase, in the order of the slices."""
    headers = {}
    for path in dict.fromkeys(frame.path for frame in stack.phases[0]):
        with parsing(path):
            header = headers[path] = read_dataset(path, stop_before_pixels=True)
            if len(headers) == 1:  # The patient is copied from the first file.
                header.decode()
                for keyword in _MAY_BE_EMPTY:
                    header.setdefault(keyword, None)
                _empty_malformed(header)
        needed = ["StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"]
        needed += ["FrameOfReferenceUID"] if stack.phases[0][0].has_position else []
        if missing := [keyword for keyword in needed if not header.get(keyword)]:
            raise DataError(f"{path}: it has no {missing[0]} to refer to. Export it with that, or write NIfTI.")
    return headers


def _empty_malformed(header: Dataset) -> None:
    """Empty malformed values that anonymisers leave, such as a birth date of 00000000. A PACS needs only the IDs."""
    from pydicom.valuerep import DA, TM

    parsers: dict[str, Callable[[Any], object]]
    parsers = {"PatientBirthDate": DA, "StudyDate": DA, "StudyTime": TM, "PatientSex": ("M", "F", "O").index}
    for keyword, parse in parsers.items():
        try:
            parse(header[keyword].value)
        except TypeError, ValueError:
            header[keyword].value = None


def new_series() -> dict[str, Any]:
    """Return highdicom's arguments for an instance in a new series of its own."""
    from pydicom.uid import generate_uid

    return {
        "series_instance_uid": generate_uid(prefix=None),
        "sop_instance_uid": generate_uid(prefix=None),
        "series_number": _SERIES_NUMBER,
        "instance_number": 1,
        "series_description": NOTICE,
        "manufacturer": MAKER,
        "manufacturer_model_name": MAKER,
        "software_versions": version(MAKER),
        "device_serial_number": "0",
        "specific_character_set": "ISO_IR 192",
    }


def long_string(text: str) -> str:
    """Fit text to DICOM's LO: short, on one line, and without the backslash that separates values."""
    return " ".join(text.replace("\\", "/").split()).encode()[:_LONGEST_TEXT_BYTES].decode(errors="ignore")


@contextmanager
def deriving(stack: Stack) -> Iterator[None]:
    """Turn highdicom's errors about the tags that it copies into a `DataError` that does not quote their values."""
    try:
        yield
    except (ValueError, TypeError, AttributeError, KeyError) as error:
        raise DataError(
            f"{stack.series}: its headers lack tags that DICOM segments need, or break the standard. "
            "Export it again, or write NIfTI."
        ) from error


def to_bytes(dataset: Dataset) -> bytes:
    content = io.BytesIO()
    dataset.save_as(content, enforce_file_format=True)
    return content.getvalue()
