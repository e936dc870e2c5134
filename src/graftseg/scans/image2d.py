"""Read 2D images in PNG, JPEG, TIFF and BMP, and write their masks as PNG."""

import io
import math
import struct
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from graftseg.runtime.errors import DataError
from graftseg.runtime.files import regular
from graftseg.scans.limits import MAX_2D_PIXELS, check_size
from graftseg.scans.raster import NativeGrid, Raster
from graftseg.scans.scan import Scan

PILLOW_FORMATS = ("PNG", "JPEG", "TIFF", "BMP")
DECODING_ERRORS = (OSError, SyntaxError, ValueError, TypeError, EOFError, struct.error)
OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
MAX_PNG_VALUE = 2**16 - 1
WHITE_IS_ZERO = 0
PLANAR = 2


def read(path: Path) -> Raster:
    """Read the image at its full bit depth, rotated as its EXIF orientation says."""
    with regular(path).open("rb") as file:
        try:
            return _decode(file, path)
        except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
            raise DataError(
                f"{path}: its size is over the limit of {MAX_2D_PIXELS:,} pixels. Crop or shrink it."
            ) from error
        except UnidentifiedImageError as error:
            raise DataError(
                f"{path}: not a grey or colour PNG, JPEG, TIFF or BMP image, or damaged. Export it again."
            ) from error
        except DECODING_ERRORS as error:
            raise DataError(f"{path}: the file is truncated or damaged ({error}). Copy it again.") from error


def check_source(like: Scan, path: Path) -> None:
    """Refuse to write a PNG for a scan of more than one slice."""
    if 1 not in like.geometry.shape:
        raise DataError(f"{path}: a PNG holds one slice, but the scan is {like.geometry}. Write NIfTI.")


def encode(labels: NDArray[Any], like: Scan, path: Path) -> bytes:
    """Encode a label map as a single-channel PNG of 8 or 16 bits. A DICOM slice keeps its rows and columns."""
    if labels.size > math.prod(like.geometry.shape):
        raise DataError(f"{path}: a PNG holds one frame, but the scan has {len(labels)}. Write NIfTI.")
    plane = like.to_native(labels).T if like.native.has_rows else labels.reshape(like.geometry.shape)
    if labels.max() > MAX_PNG_VALUE:
        raise DataError(f"{path}: label {labels.max()} does not fit in a PNG. Write NIfTI.")
    content = io.BytesIO()
    Image.fromarray(plane.squeeze(plane.shape.index(1))).save(content, "PNG", compress_level=1)
    return content.getvalue()


def _decode(file: BinaryIO, path: Path) -> Raster:
    opened = Image.open(file, formats=PILLOW_FORMATS)
    check_size(path, opened.size, MAX_2D_PIXELS)
    _refuse_stack(opened, path)
    tags = getattr(opened, "tag_v2", {})
    _refuse_planes(opened, tags, path)
    is_lossy = opened.format in ("JPEG", "MPO") or "jpeg" in str(opened.info.get("compression"))
    has_deep_colour = len(opened.getbands()) > 1 and any(";16" in _raw_mode(t.args) for t in opened.tile)
    ImageOps.exif_transpose(opened, in_place=True)
    image: Image.Image = opened
    if image.mode in ("CMYK", "YCbCr", "LAB", "RGBX", "PA"):
        image = image.convert("RGBA" if image.mode == "PA" else "RGB")
    values = np.atleast_3d(np.asarray(image.convert("L") if image.mode == "1" else image))
    if has_deep_colour and image is opened:
        values = values.astype(np.uint16) << 8 | _low_bytes(file)
    if image.mode.startswith("I;16") and tags.get(Tag.PhotometricInterpretation) == WHITE_IS_ZERO:
        values = ~values  # Pillow inverts only images of up to 8 bits.
    channels = np.moveaxis(values, 2, 0)[:, None]
    alpha = palette = None
    if image.mode in ("LA", "RGBA"):
        channels, alpha = channels[:-1], channels[-1]
    if image.mode == "P":
        palette = np.zeros((256, 3), np.uint8)
        colours = (image.getpalette() or [])[: palette.size]
        palette.flat[: len(colours)] = colours
    if "transparency" in image.info and image.mode in ("P", "L", "RGB"):
        alpha = np.asarray(image.convert("RGBA"))[None, :, :, 3]
    return Raster(channels, NativeGrid.of_2d_image(*values.shape[:2]), alpha, palette, is_lossy)


def _refuse_stack(image: ImageFile.ImageFile, path: Path) -> None:
    """Refuse pages of one size, which could be slices, frames or channels. Smaller pages are only previews."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return
    size = image.size
    image.seek(1)
    if image.width >= size[0] and image.height >= size[1]:
        raise DataError(f"{path}: it holds several pages. Save a volume as NIfTI, or each page as a file of its own.")
    image.seek(0)


def _refuse_planes(image: ImageFile.ImageFile, tags: Mapping[int, Any], path: Path) -> None:
    """Refuse TIFFs that Pillow misreads: deep colour stored plane by plane, and several grey channels."""
    samples = tags.get(Tag.SamplesPerPixel, 1)
    is_deep_planar = tags.get(Tag.PlanarConfiguration) == PLANAR and max(tags.get(Tag.BitsPerSample, (1,))) > 8
    if samples > 1 and (is_deep_planar or len(image.getbands()) == 1):
        raise DataError(
            f"{path}: this arrangement of {samples} TIFF channels is not read. "
            "Save it as PNG, or each channel as a file of its own (_0000, _0001 and so on)."
        )


def _raw_mode(decoder_arguments: Any) -> str:
    """Return how the file packs a pixel, such as `RGB;16B`. BMP gives "", since its 16 bits are a whole pixel's."""
    mode = str(decoder_arguments[0] if isinstance(decoder_arguments, tuple) else decoder_arguments)
    return "" if mode.startswith("BGR") else mode


def _low_bytes(file: BinaryIO) -> NDArray[np.uint8]:
    """Return the low bytes of 16-bit colour. Pillow keeps only the high byte, so it is told the opposite byte order."""
    image = Image.open(file, formats=PILLOW_FORMATS)
    mode = _raw_mode(image.tile[0].args)
    # Grey with alpha has no mode for the opposite order, but its four bytes can be read as RGBA.
    is_grey = mode == "LA;16B"
    swapped = "RGBA" if is_grey else mode[:-1] + OTHER_BYTE_ORDER[mode[-1]]
    image.tile = [
        tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
        for tile in image.tile
    ]
    ImageOps.exif_transpose(image, in_place=True)
    values = np.asarray(image)
    return values[..., [1, 1, 1, 3]] if is_grey else values
