"""Locate and check the Pixel Data element of a file, which holds uncompressed grey values or compressed frames."""

import itertools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from graftseg.runtime.errors import DataError
from graftseg.scans.dicom.codestreams import jpeg_header, rle_header
from graftseg.scans.dicom.elements import numbers, text

if TYPE_CHECKING:
    from pydicom import Dataset

_TAG = b"\xe0\x7f\x10\x00"
_UNDEFINED_LENGTH = 0xFFFFFFFF
_LITTLE_ENDIAN = ("1.2.840.10008.1.2", "1.2.840.10008.1.2.1")
_RLE = "1.2.840.10008.1.2.5"


@dataclass(frozen=True, slots=True)
class Uncompressed:
    """Grey values that start at byte `offset`. Each is in the lowest `bits` of a `dtype`."""

    offset: int
    dtype: str
    bits: int
    is_inverted: bool

    def read(self, path: Path, shape: tuple[int, ...]) -> NDArray[Any]:
        """Read the values without rescaling them. MONOCHROME1 is inverted within the range of its bits."""
        values = np.fromfile(path, self.dtype, math.prod(shape), offset=self.offset).reshape(shape)
        if self.is_inverted:
            np.invert(values, out=values)
        if unused := 8 * values.itemsize - self.bits:  # Unused bits may hold an overlay, or lack the sign.
            values <<= unused
            values >>= unused
        return values


@dataclass(frozen=True, slots=True)
class Compressed:
    """Fragments that start at byte `offset`. The file's header says that a pixel has `samples` values of `bits`."""

    offset: int
    is_rle: bool
    samples: int
    bits: int

    def check(self, path: Path, shape: tuple[int, int]) -> None:
        """Refuse a frame whose size is not the file's, since decoders allocate by the one and copy by the other."""
        from pydicom.encaps import generate_fragments

        compare = self._rle_mismatch if self.is_rle else self._jpeg_mismatch
        with path.open("rb") as file:
            file.seek(self.offset)
            fragments = generate_fragments(file)
            # The table of offsets comes first. RLE is slow to measure, so only its first frame is checked.
            for fragment in itertools.islice(fragments, 1, 2) if self.is_rle else fragments:
                if mismatch := compare(fragment, shape):
                    found, stated = mismatch
                    raise DataError(
                        f"{path}: a compressed frame {found}, where the file's header says {stated}. Export it again."
                    )

    def _jpeg_mismatch(self, fragment: bytes, shape: tuple[int, int]) -> tuple[str, str] | None:
        if (own := jpeg_header(fragment)) is None:
            return None
        if (own.rows, own.columns) != shape:
            return f"is {own.columns} x {own.rows} pixels", f"{shape[1]} x {shape[0]}"
        return (f"has {own.bits} bits a value", str(self.bits)) if own.bits > self.bits else None

    def _rle_mismatch(self, fragment: bytes, shape: tuple[int, int]) -> tuple[str, str] | None:
        own = rle_header(fragment)
        if own.bits != self.samples * self.bits:
            return f"has {own.bits} bits a pixel", str(self.samples * self.bits)
        is_whole = own.pixels - math.prod(shape) in (0, 1)  # Some writers pad what they compress.
        return None if is_whole else (f"has {own.pixels:,} pixels", f"{shape[1]} x {shape[0]}")


def locate(dataset: Dataset, file: BinaryIO, count: int) -> Uncompressed | Compressed | None:
    """Locate the `count` pixels of the element at the position of `file`. Return None for colour or big endian data."""
    head = file.read(12)
    if len(head) < 12 or not head.startswith(_TAG):
        return None
    is_explicit = head[4:8] in (b"OB\0\0", b"OW\0\0")  # As lengths these would be odd, which DICOM forbids.
    offset = file.tell() - (0 if is_explicit else 4)
    length = int.from_bytes(head[8:] if is_explicit else head[4:8], "little")
    syntax = dataset.file_meta.get("TransferSyntaxUID")
    if length == _UNDEFINED_LENGTH:
        return Compressed(offset, syntax == _RLE, int(dataset.get("SamplesPerPixel") or 1), int(dataset.BitsAllocated))
    layout = numbers(dataset, "SamplesPerPixel", "BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation")
    photometric = text(dataset, "PhotometricInterpretation")
    if syntax in _LITTLE_ENDIAN and photometric.startswith("MONOCHROME"):
        match tuple(map(int, layout)):
            case (1, 8 | 16 | 32 as size, bits, high, signed) if high + 1 == bits <= size <= 8 * length // count:
                return Uncompressed(offset, f"<{'i' if signed else 'u'}{size // 8}", bits, photometric == "MONOCHROME1")
    return None
