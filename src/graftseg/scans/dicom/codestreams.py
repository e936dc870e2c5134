"""Read the size of a compressed frame without decoding it."""

import itertools
import struct
from typing import NamedTuple

_JPEG_START, _JPEG_2000_START, _JP2_BOX = b"\xff\xd8\xff", b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP  "
_JPEG_FRAME_MARKERS = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}  # These are SOFn and JPEG-LS's marker.
_NO_RUN = 128


class JpegHeader(NamedTuple):
    """The size of a JPEG frame. `bits` is the depth of one value."""

    bits: int
    rows: int
    columns: int


class RleHeader(NamedTuple):
    """The size of an RLE frame, which does not state its rows. `bits` is the depth of a whole pixel."""

    bits: int
    pixels: int


def jpeg_header(fragment: bytes) -> JpegHeader | None:
    """Return the header of the JPEG, JPEG-LS or JPEG 2000 frame that starts with this fragment, if one does."""
    if fragment.startswith((_JPEG_2000_START, _JP2_BOX)) and (at := fragment.find(_JPEG_2000_START)) >= 0:
        right, bottom, left, top, depth = struct.unpack_from(">4I18xB", fragment, at + 8)
        return JpegHeader((depth & 0x7F) + 1, bottom - top, right - left)  # The highest bit is the sign.
    at = 2
    while fragment.startswith(_JPEG_START) and at + 9 <= len(fragment) and fragment[at] == 0xFF:
        if fragment[at + 1] in _JPEG_FRAME_MARKERS:
            return JpegHeader(*struct.unpack_from(">B2H", fragment, at + 4))
        at += 1 if fragment[at + 1] == 0xFF else 2 + int.from_bytes(fragment[at + 2 : at + 4])
    return None


def rle_header(frame: bytes) -> RleHeader:
    """Measure an RLE frame. Each segment holds one byte of every pixel (PS3.5, annex G), so the shortest suffices."""
    count, *starts = struct.unpack_from("<16I", frame)
    segments = (frame[start:end] for start, end in itertools.pairwise([*starts[:count], len(frame)]))
    return RleHeader(8 * count, _unpacked_length(min(segments, key=len)))


def _unpacked_length(segment: bytes) -> int:
    length, at, last = 0, 0, len(segment) - 1  # A single last byte is padding.
    while at < last:
        code = segment[at]
        if code < _NO_RUN:
            length, at = length + code + 1, at + code + 2
        elif code > _NO_RUN:
            length, at = length + 257 - code, at + 2
        else:
            at += 1
    return length
