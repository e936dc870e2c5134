"""Read one scan from the files or the folder that a user names for it, or from an image in memory."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from graftseg.runtime.errors import DataError
from graftseg.scans import itk, nifti
from graftseg.scans.dicom.series import Series
from graftseg.scans.formats import Source, files_of, read_raster
from graftseg.scans.listing import gather_series, series_in
from graftseg.scans.scan import Scan

_IMAGE_SOURCE = "The image"


def read_scan(sources: Source | Sequence[Source]) -> Scan:
    """Read one scan.

    Args:
        sources: A file or a DICOM series, or several on one grid that are the scan's channels. A series may also be
            given as its folder or as its files.
    """
    given = [sources] if isinstance(sources, str | Path | Series) else list(sources)
    if not given:
        raise DataError("No file was given to read a scan from.")
    named = [source if isinstance(source, Series) else Path(source) for source in given]
    channels = [_only_series(each) if isinstance(each, Path) and each.is_dir() else each for each in named]
    channels = gather_series(channels) or channels
    first, *others = (Scan.from_raster(read_raster(source), source) for source in channels)
    for source, other in zip(channels[1:], others, strict=True):
        if other.is_2d != first.is_2d or not other.geometry.matches(first.geometry):
            raise DataError(
                f"{source}: this channel is {other.geometry}, but {channels[0].name} is {first.geometry}. "
                "Resample the channels to one grid."
            )
    if others:
        first = Scan(np.concatenate([scan.pixels for scan in (first, *others)]), first.geometry, first.native)
    return replace(first, files=tuple(file.absolute() for source in channels for file in files_of(source)))


def scan_of_image(image: object) -> Scan | None:
    """Return the scan that this nibabel or SimpleITK image's file would give, or None for any other object.

    The scan's label maps have the axis order of `image.get_fdata()` or `SimpleITK.GetArrayFromImage(image)`.
    """
    # If the object is such an image, its package is already imported, so neither has to be imported here.
    if (nibabel := sys.modules.get("nibabel")) and isinstance(image, nibabel.spatialimages.SpatialImage):
        # The scan remembers the files that the image was loaded from, so that no mask overwrites them.
        files = tuple(Path(each.filename).absolute() for each in image.file_map.values() if each.filename)
        return replace(Scan.from_raster(nifti.raster_of(image, _IMAGE_SOURCE), _IMAGE_SOURCE), files=files)
    if (simple_itk := sys.modules.get("SimpleITK")) and isinstance(image, simple_itk.Image):
        return Scan.from_raster(itk.raster_of(image, _IMAGE_SOURCE), _IMAGE_SOURCE)
    return None


def _only_series(folder: Path) -> Series:
    found = series_in(folder)
    if len(found) > 1:
        names = ", ".join(series.name for series in found[:4]) + (", ..." if len(found) > 4 else "")
        raise DataError(f"{folder}: it holds {len(found)} DICOM series ({names}). Give a folder with one of them.")
    if not found:
        raise DataError(f"{folder}: this folder holds no DICOM image. Give the scan's file.")
    return found[0]
