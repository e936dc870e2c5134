"""The largest inputs that are read. Readers check a header against these before decoding."""

import math
from collections.abc import Sequence

from graftseg.runtime.errors import DataError

MAX_VOXELS = 2**31
MAX_2D_PIXELS = 80_000_000
MAX_FRAMES = 200_000
MAX_FILES = 1_000_000
MAX_STRUCTURES = 1000
MAX_TEXT_HEADER_BYTES = 2**22
MAX_DEFLATED_DICOM_BYTES = 2**27
MAX_OUTLINE_PIXELS = 2_000_000


def check_size(source: object, shape: Sequence[int], limit: int) -> None:
    """Refuse a shape that is empty or holds more than `limit` values."""
    size = " x ".join(map(str, shape))
    if min(shape) < 1:
        raise DataError(f"{source}: its size is {size}, so it holds nothing.")
    if math.prod(shape) > limit:
        raise DataError(f"{source}: its size, {size}, is over the limit of {limit:,} values. Crop or shrink it.")


def check_volume_size(source: object, shape: Sequence[int]) -> None:
    """Refuse a volume that is too large, or that has more than one axis beyond the three spatial ones."""
    check_size(source, shape, MAX_VOXELS)
    if sum(length > 1 for length in shape[3:]) > 1:
        raise DataError(f"{source}: shape {shape} has both frames and channels. Save a file for each frame.")
    check_count(source, math.prod(shape[3:]), "frames", MAX_FRAMES)


def check_count(source: object, count: int, what: str, limit: int) -> None:
    if count > limit:
        raise DataError(f"{source}: it has {count:,} {what}, over the limit of {limit:,}. Give a part of it.")
