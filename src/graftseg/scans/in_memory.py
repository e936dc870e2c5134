"""Make scans from nibabel and SimpleITK images that are already in memory."""

import sys
from dataclasses import replace
from pathlib import Path

from graftseg.scans import itk, nifti
from graftseg.scans.scan import Scan

SOURCE = "The image"


def scan_of_image(image: object) -> Scan | None:
    """Return the scan that this nibabel or SimpleITK image's file would give, or None for any other object.

    The scan's label maps have the axis order of `image.get_fdata()` or `SimpleITK.GetArrayFromImage(image)`.
    """
    # If the object is such an image, its package is already imported, so neither has to be imported here.
    if (nibabel := sys.modules.get("nibabel")) and isinstance(image, nibabel.spatialimages.SpatialImage):
        # The scan remembers the files that the image was loaded from, so that no mask overwrites them.
        files = tuple(Path(each.filename).absolute() for each in image.file_map.values() if each.filename)
        return replace(Scan.from_raster(nifti.raster_of(image, SOURCE), SOURCE), files=files)
    if (simple_itk := sys.modules.get("SimpleITK")) and isinstance(image, simple_itk.Image):
        return Scan.from_raster(itk.raster_of(image, SOURCE), SOURCE)
    return None
