"""The Pixel Data element as it lies in a file: uncompressed grey values, or the headers of compressed frames."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from graftseg.errors import DataError
from graftseg.scans.dicom.elements import numbers, text

if TYPE_CHECKING:
    from pydicom import Dataset

_TAG = b"\xe0\x7f\x10\x00"
_UNDEFINED_LENGTH = 0xFFFFFFFF
_LITTLE_ENDIAN = ("1.2.840.10008.1.2", "1.2.840.10008.1.2.1")
_JPEG_START, _JPEG_2000_START, _JP2_BOX = b"\xff\xd8\xff", b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP  "
_JPEG_FRAME_MARKERS = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}  # SOFn, and that of JPEG-LS


@dataclass(frozen=True, slots=True)
class Uncompressed:
    """Grey values from byte `offset` on, each in the lowest `bits` of a `dtype`."""

    offset: int
    dtype: str
    bits: int
    is_inverted: bool

    def read(self, path: Path, shape: tuple[int, ...]) -> NDArray[Any]:
        """Before rescaling, with MONOCHROME1 mirrored in the range of its bits."""
        values = np.fromfile(path, self.dtype, math.prod(shape), offset=self.offset).reshape(shape)
        if self.is_inverted:
            np.invert(values, out=values)
        if unused := 8 * values.itemsize - self.bits:  # they may hold an overlay, or lack the sign
            values <<= unused
            values >>= unused
        return values


@dataclass(frozen=True, slots=True)
class Compressed:
    """Fragments from byte `offset` on."""

    offset: int

    def check(self, path: Path, shape: tuple[int, int]) -> None:
        """Decoders set memory aside by a frame's own header, and then copy it by the file's."""
        from pydicom.encaps import generate_fragments

        with path.open("rb") as file:
            file.seek(self.offset)
            for own in filter(None, map(_own_shape, generate_fragments(file))):
                if own != shape:
                    raise DataError(
                        f"{path}: a compressed frame is {own[1]} x {own[0]} pixels, where the file's header says "
                        f"{shape[1]} x {shape[0]}. Export it again."
                    )


def locate(dataset: "Dataset", file: BinaryIO, count: int) -> Uncompressed | Compressed | None:
    """The `count` pixels whose element `file` stands at. None for other forms, such as colours or big endian."""
    head = file.read(12)
    if len(head) < 12 or not head.startswith(_TAG):
        return None
    is_explicit = head[4:8] in (b"OB\0\0", b"OW\0\0")  # as lengths these are odd, which none may be
    offset = file.tell() - (0 if is_explicit else 4)
    length = int.from_bytes(head[8:] if is_explicit else head[4:8], "little")
    if length == _UNDEFINED_LENGTH:
        return Compressed(offset)
    layout = numbers(dataset, "SamplesPerPixel", "BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation")
    photometric = text(dataset, "PhotometricInterpretation")
    if dataset.file_meta.get("TransferSyntaxUID") in _LITTLE_ENDIAN and photometric.startswith("MONOCHROME"):
        match tuple(map(int, layout)):
            case (1, 8 | 16 | 32 as size, bits, high, signed) if high + 1 == bits <= size <= 8 * length // count:
                return Uncompressed(offset, f"<{'i' if signed else 'u'}{size // 8}", bits, photometric == "MONOCHROME1")
    return None


def _own_shape(fragment: bytes) -> tuple[int, ...] | None:
    """Rows and columns, if a JPEG, JPEG-LS or JPEG 2000 frame starts with this fragment."""
    if fragment.startswith((_JPEG_2000_START, _JP2_BOX)) and (at := fragment.find(_JPEG_2000_START)) >= 0:
        right, bottom, left, top = struct.unpack_from(">4I", fragment, at + 8)
        return bottom - top, right - left
    at = 2
    while fragment.startswith(_JPEG_START) and at + 9 <= len(fragment) and fragment[at] == 0xFF:
        if fragment[at + 1] in _JPEG_FRAME_MARKERS:
            return struct.unpack_from(">2H", fragment, at + 5)
        at += 1 if fragment[at + 1] == 0xFF else 2 + int.from_bytes(fragment[at + 2 : at + 4])
    return None
