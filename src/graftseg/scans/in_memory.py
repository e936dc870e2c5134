"""nibabel and SimpleITK images that are already in memory."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from graftseg.scans import itk, nifti
from graftseg.scans.scan import Scan

if TYPE_CHECKING:
    from nibabel.spatialimages import SpatialImage

SOURCE = "The image"


def scan_of_image(image: object) -> Scan | None:
    """The scan that this nibabel or SimpleITK image's file would give. None for any other object.

    Its label maps have the axis order of `image.get_fdata()` or `SimpleITK.GetArrayFromImage(image)`.
    """
    # An image's own library is imported already, so neither has to be imported to find out.
    if (nibabel := sys.modules.get("nibabel")) and isinstance(image, nibabel.spatialimages.SpatialImage):
        return replace(Scan.from_raster(nifti.raster_of(image, SOURCE), SOURCE), files=_files(image))
    if (simple_itk := sys.modules.get("SimpleITK")) and isinstance(image, simple_itk.Image):
        return Scan.from_raster(itk.raster_of(image, SOURCE), SOURCE)
    return None


def _files(image: SpatialImage) -> tuple[Path, ...]:
    """Those that it was loaded from, which no mask may overwrite."""
    return tuple(Path(holder.filename).absolute() for holder in image.file_map.values() if holder.filename)
