"""Scans in one orientation, whatever the file; label maps back on the file's own grid."""

from graftseg.scans.alignment import align
from graftseg.scans.formats import (
    count_frames,
    is_picture_name,
    is_scan_name,
    label_suffix,
    read_raster,
    read_scan,
    stem,
    write_labels,
)
from graftseg.scans.geometry import Geometry
from graftseg.scans.limits import MAX_PICTURE_PIXELS, MAX_VOXELS
from graftseg.scans.raster import NativeGrid, Raster
from graftseg.scans.scan import Scan

__all__ = [
    "MAX_PICTURE_PIXELS",
    "MAX_VOXELS",
    "Geometry",
    "NativeGrid",
    "Raster",
    "Scan",
    "align",
    "count_frames",
    "is_picture_name",
    "is_scan_name",
    "label_suffix",
    "read_raster",
    "read_scan",
    "stem",
    "write_labels",
]
