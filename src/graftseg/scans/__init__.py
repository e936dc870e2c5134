"""Read scans of any format into one canonical orientation, and write label maps back on each file's own grid."""

from graftseg.scans.alignment import align
from graftseg.scans.dicom.series import Series
from graftseg.scans.formats import (
    Source,
    count_frames,
    files_of,
    find_segments,
    holds_segments,
    is_2d_name,
    is_scan_name,
    path_of,
    read_raster,
    stem,
)
from graftseg.scans.geometry import Geometry
from graftseg.scans.raster import NativeGrid, Raster
from graftseg.scans.reading import read_scan, scan_of_image
from graftseg.scans.scan import Scan
from graftseg.scans.segments import Segment
from graftseg.scans.writing import label_suffix, write_labels, write_segments

__all__ = [
    "Geometry",
    "NativeGrid",
    "Raster",
    "Scan",
    "Segment",
    "Series",
    "Source",
    "align",
    "count_frames",
    "files_of",
    "find_segments",
    "holds_segments",
    "is_2d_name",
    "is_scan_name",
    "label_suffix",
    "path_of",
    "read_raster",
    "read_scan",
    "scan_of_image",
    "stem",
    "write_labels",
    "write_segments",
]
