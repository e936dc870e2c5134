"""Reading by a file's ending or, for DICOM, its content. A format is one module and its rows in these tables."""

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
"""Where a scan or a mask is read from: one file, or the files of a DICOM series."""

SLICER_ENDING = ".seg.nrrd"
READERS: dict[str, Callable[[Path], Raster]] = {
    **dict.fromkeys((".nii", ".nii.gz"), nifti.read),
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp"), image2d.read),
}
TEXT_HEADERS: dict[str, Callable[[Path], itk.TextHeader]] = {
    **dict.fromkeys((".nrrd", ".nhdr", SLICER_ENDING, ".seg.nhdr"), nrrd.read_header),
    **dict.fromkeys((".mha", ".mhd"), metaimage.read_header),
}
# Known so that a folder of them gets a message, rather than being passed over as junk.
NOT_READ = {".mgz": "MGH", ".mgh": "MGH", ".hdr": "Analyze", ".gif": "GIF", ".webp": "WebP"}
READ = "NIfTI, NRRD, MetaImage, DICOM, PNG, JPEG, TIFF or BMP"

_NOT_DICOM = (*READERS, *TEXT_HEADERS, *NOT_READ)
_ENDINGS = (*_NOT_DICOM, *files.ENDINGS, SEG_ENDING, RTSTRUCT_ENDING)
_LONGEST_ENDING = re.compile(rf"(?:{'|'.join(map(re.escape, _ENDINGS))})\Z")


def is_scan_name(name: str) -> bool:
    """Whether a file name ends as scans and masks do, in a format that is read or not."""
    return name.lower().endswith(_ENDINGS)


def is_2d_name(name: str) -> bool:
    return READERS.get(ending(Path(name))) is image2d.read


def is_dicom(path: Path) -> bool:
    return not path.name.lower().endswith(_NOT_DICOM) and files.is_dicom(path)


def ending(source: Source) -> str:
    """In lower case. A series has none."""
    if isinstance(source, Series):
        return ""
    known = _LONGEST_ENDING.search(source.name.lower())
    return known[0] if known else source.suffix.lower()


def stem(source: Source) -> str:
    """The name without its ending: `a.1.nii.gz` gives `a.1`."""
    return source.name[: len(source.name) - len(ending(source))] or source.name


def path_of(source: Source) -> Path:
    """The file, or the folder of a series."""
    return source.path if isinstance(source, Series) else source


def files_of(source: Source) -> list[Path]:
    """Every file that reading it opens."""
    if isinstance(source, Series):
        return [instance.path for instance in source.instances]
    with contextlib.suppress(OSError, DataError):
        if read_header := TEXT_HEADERS.get(ending(source)):
            return list(dict.fromkeys([source, read_header(source).payload.path]))
    return [source]


def read_raster(source: Source) -> Raster:
    """The values as stored, in the inside orientation."""
    with _reading(source):
        source = _opened(source)
        if isinstance(source, Series):
            return pixels.read(source)
        if read_header := TEXT_HEADERS.get(ending(source)):
            return itk.read(read_header(source))
        if read := READERS.get(ending(source)):
            return read(source)
    raise DataError(f"{source}: {NOT_READ.get(ending(source), 'this format')} is not read. Convert it to {READ}.")


def find_segments(source: Source) -> list[StoredSegment] | None:
    """The named segments of a Slicer segmentation, a DICOM SEG or an RTSTRUCT. None for any other source."""
    with _reading(source):
        source = _opened(source)
        if isinstance(source, Path):
            return slicer.find_segments(source) if TEXT_HEADERS.get(ending(source)) is nrrd.read_header else None
        if source.first.fault:
            raise DataError(source.first.fault)
        if source.has_segments:
            return (seg_reading.find_segments if source.first.kind == "SEG" else rtstruct.find_segments)(source.path)
    return None


def holds_segments(source: Source) -> bool:
    """Whether it is such a file, and so no scan. It need not be whole."""
    if isinstance(source, Series):
        return source.has_segments
    with contextlib.suppress(DataError):
        return ending(source).startswith(".seg.") or find_segments(source) is not None
    return False


def count_frames(source: Source) -> int:
    """The length of the fourth axis, without decoding anything. 1 for a source that `read_raster` refuses."""
    with contextlib.suppress(OSError, DataError):
        if isinstance(source, Series):
            return len(stacking.stack(source)[0].phases)
        if read_header := TEXT_HEADERS.get(ending(source)):
            return itk.count_frames(read_header(source))
        if READERS.get(ending(source)) is nifti.read:
            return nifti.count_frames(source)
    return 1


def _opened(source: Source) -> Source:
    """A DICOM file by itself is a series of one."""
    if isinstance(source, Series) or not is_dicom(source):
        return source
    if found := find_series([source]):
        return found[0]
    raise DataError(f"{source}: this DICOM file holds no image. Give the folder of the series.")


@contextlib.contextmanager
def _reading(source: Source) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"{source}: cannot be read ({error.strerror or error}).") from error
    except MemoryError as error:
        raise DataError(f"{source}: too large for this machine's memory. Crop or shrink it.") from error
