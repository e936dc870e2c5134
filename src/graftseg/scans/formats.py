"""The file formats that are read. A file's ending chooses its reader, and DICOM is also recognised by its content.

To add a file format:

1. Write a module in this folder with a function `read(path) -> Raster`. `nifti.py` is the example for volumes, and
`image2d.py` for 2D images. Check the size in the header against `limits.py` before decoding, and raise `DataError` for
a bad file. For a volume, make a `NativeGrid` from the file's shape and its affine to RAS millimetres, and return
`Raster.of_volume(values, grid)`, which turns the values to the canonical orientation.

2. Add its endings to `READERS` below, add its name to `SUPPORTED_NAMES`, and remove it from `UNSUPPORTED` if it is
there. Data sets, `predict` and `evaluate` then accept it. A format that ITK decodes behind a text header goes in
`TEXT_HEADERS` instead, as `metaimage.py` does. If it can hold a time series, add it to `count_frames` too.

3. To write masks in the format, add a function `encode(labels, like, path) -> bytes` to the module, and a row to
`ENCODERS` in `writing.py`. Without one, the masks of a volume are written as NIfTI.

4. Add the format to `FORMS` in `tests/forms.py`, so that the tests check that it gives the same mask as the others.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from graftseg.runtime.errors import DataError
from graftseg.scans import image2d, itk, metaimage, nifti, nrrd, slicer
from graftseg.scans.dicom import files, pixels, rtstruct, seg_reading, stacking
from graftseg.scans.dicom.series import RTSTRUCT_ENDING, SEG_ENDING, Series, find_series
from graftseg.scans.raster import Raster
from graftseg.scans.segments import StoredSegment

Source = Path | Series
"""A scan or a mask is read from one file, or from the files of a DICOM series."""

SLICER_ENDING = ".seg.nrrd"
READERS: dict[str, Callable[[Path], Raster]] = {
    **dict.fromkeys((".nii", ".nii.gz"), nifti.read),
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp"), image2d.read),
}
TEXT_HEADERS: dict[str, Callable[[Path], itk.TextHeader]] = {
    **dict.fromkeys((".nrrd", ".nhdr", SLICER_ENDING, ".seg.nhdr"), nrrd.read_header),
    **dict.fromkeys((".mha", ".mhd"), metaimage.read_header),
}
# These endings are listed so that such files get a message, and are not silently skipped.
UNSUPPORTED = {".mgz": "MGH", ".mgh": "MGH", ".hdr": "Analyze", ".gif": "GIF", ".webp": "WebP"}
SUPPORTED_NAMES = "NIfTI, NRRD, MetaImage, DICOM, PNG, JPEG, TIFF or BMP"

_NOT_DICOM = (*READERS, *TEXT_HEADERS, *UNSUPPORTED)
_ENDINGS = (*_NOT_DICOM, *files.ENDINGS, SEG_ENDING, RTSTRUCT_ENDING)
_LONGEST_ENDING = re.compile(rf"(?:{'|'.join(map(re.escape, _ENDINGS))})\Z")


def is_scan_name(name: str) -> bool:
    """Return whether a file name has the ending of a known format, whether or not that format is supported."""
    return name.lower().endswith(_ENDINGS)


def is_2d_name(name: str) -> bool:
    return READERS.get(ending(Path(name))) is image2d.read


def is_dicom(path: Path) -> bool:
    return not path.name.lower().endswith(_NOT_DICOM) and files.is_dicom(path)


def ending(source: Source) -> str:
    """Return the file's ending in lower case, such as `.nii.gz`. A series has none."""
    if isinstance(source, Series):
        return ""
    known = _LONGEST_ENDING.search(source.name.lower())
    return known[0] if known else source.suffix.lower()


def stem(source: Source) -> str:
    """Return the name without its ending: `a.1.nii.gz` gives `a.1`."""
    return source.name[: len(source.name) - len(ending(source))] or source.name


def path_of(source: Source) -> Path:
    """Return the path of the file, or the folder of the series."""
    return source.path if isinstance(source, Series) else source


def files_of(source: Source) -> list[Path]:
    """Return every file that is opened to read the source."""
    if isinstance(source, Series):
        return [instance.path for instance in source.instances]
    with contextlib.suppress(OSError, DataError):
        if read_header := TEXT_HEADERS.get(ending(source)):
            return list(dict.fromkeys([source, read_header(source).payload.path]))
    return [source]


def read_raster(given: Source) -> Raster:
    """Read a source with the reader for its format, and return its values in the canonical orientation."""
    with _reading(given) as source:
        if isinstance(source, Series):
            return pixels.read(source)
        if read_header := TEXT_HEADERS.get(ending(source)):
            return itk.read(read_header(source))
        if read := READERS.get(ending(source)):
            return read(source)
    raise DataError(
        f"{source}: {UNSUPPORTED.get(ending(source), 'this format')} is not read. Convert it to {SUPPORTED_NAMES}."
    )


def find_segments(given: Source) -> list[StoredSegment] | None:
    """Return the named segments of a Slicer segmentation, a DICOM SEG or an RTSTRUCT, or None for any other source."""
    with _reading(given) as source:
        if isinstance(source, Path):
            return slicer.find_segments(source) if TEXT_HEADERS.get(ending(source)) is nrrd.read_header else None
        if source.first.fault:
            raise DataError(source.first.fault)
        if source.has_segments:
            return (seg_reading.find_segments if source.first.kind == "SEG" else rtstruct.find_segments)(source.path)
    return None


def holds_segments(source: Source) -> bool:
    """Return whether the source is a file of named segments, even a damaged one, and therefore not a scan."""
    if isinstance(source, Series):
        return source.has_segments
    with contextlib.suppress(DataError):
        return ending(source).startswith(".seg.") or find_segments(source) is not None
    return False


def count_frames(source: Source) -> int:
    """Return the length of the fourth axis without decoding anything, or 1 if the source cannot be read."""
    with contextlib.suppress(OSError, DataError):
        if isinstance(source, Series):
            return len(stacking.stack(source)[0].phases)
        if read_header := TEXT_HEADERS.get(ending(source)):
            return itk.count_frames(read_header(source))
        if READERS.get(ending(source)) is nifti.read:
            return nifti.count_frames(source)
    return 1


@contextlib.contextmanager
def _reading(source: Source) -> Iterator[Source]:
    """Yield the source, with a single DICOM file as a series of one. Failures to read it become a `DataError`."""
    try:
        found = find_series([source]) if isinstance(source, Path) and is_dicom(source) else [source]
        if not found:
            raise DataError(f"{source}: this DICOM file holds no image. Give the folder of the series.")
        yield found[0]
    except OSError as error:
        raise DataError(f"{source}: cannot be read ({error.strerror or error}).") from error
    except MemoryError as error:
        raise DataError(f"{source}: too large for this machine's memory. Crop or shrink it.") from error
