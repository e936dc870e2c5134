"""The Pixel Data element as it lies in a file: uncompressed grey values, or compressed frames."""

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
    """Fragments from byte `offset` on. By the file's header, a pixel is `samples` values of `bits` each."""

    offset: int
    is_rle: bool
    samples: int
    bits: int

    def check(self, path: Path, shape: tuple[int, int]) -> None:
        """Decoders set memory aside by a frame's own header, and then copy it by the file's."""
        from pydicom.encaps import generate_fragments

        with path.open("rb") as file:
            file.seek(self.offset)
            fragments = generate_fragments(file)
            # The table of offsets comes first. RLE is slow to measure, so one frame speaks for the file.
            for fragment in itertools.islice(fragments, 1, 2) if self.is_rle else fragments:
                if (
                    incompatibility := self._rle_misfit(fragment, shape)
                    if self.is_rle
                    else self._jpeg_misfit(fragment, shape)
                ):
                    raise DataError(
                        f"{path}: a compressed frame {incompatibility[0]}, where the file's header says {incompatibility[1]}. "
                        "Export it again."
                    )

    def _jpeg_misfit(self, fragment: bytes, shape: tuple[int, int]) -> tuple[str, str] | None:
        if (own := jpeg_header(fragment)) is None:
            return None
        if (own.rows, own.columns) != shape:
            return f"is {own.columns} x {own.rows} pixels", f"{shape[1]} x {shape[0]}"
        return (f"has {own.bits} bits a value", str(self.bits)) if own.bits > self.bits else None

    def _rle_misfit(self, fragment: bytes, shape: tuple[int, int]) -> tuple[str, str] | None:
        own = rle_header(fragment)
        if own.bits != self.samples * self.bits:
            return f"has {own.bits} bits a pixel", str(self.samples * self.bits)
        is_whole = own.pixels - math.prod(shape) in (0, 1)  # some writers pad what they compress
        return None if is_whole else (f"has {own.pixels:,} pixels", f"{shape[1]} x {shape[0]}")


def locate(dataset: Dataset, file: BinaryIO, count: int) -> Uncompressed | Compressed | None:
    """The `count` pixels whose element `file` stands at. None for other forms, such as colours or big endian."""
    head = file.read(12)
    if len(head) < 12 or not head.startswith(_TAG):
        return None
    is_explicit = head[4:8] in (b"OB\0\0", b"OW\0\0")  # as lengths these are odd, which none may be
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
