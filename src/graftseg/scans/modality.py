"""Infer from a scan's values and spacing whether it is CT, and along which axis it was acquired."""

import numpy as np
from numpy.typing import NDArray

from graftseg.scans.scan import Scan

THICK_SLICE_RATIO = 2.0
"""A scan has thick slices if they are at least this many times as thick as its pixels are wide."""


def acquired_axis(scan: Scan) -> int:
    """Return the axis across which a scan was acquired: that of its thick slices, or else the axial one."""
    if 1 in scan.geometry.shape:
        return scan.geometry.shape.index(1)
    spacing = scan.geometry.spacing_mm
    return int(np.argmax(spacing)) if max(spacing) >= THICK_SLICE_RATIO * sorted(spacing)[1] else 0


def sample(values: NDArray[np.float32], count: int = 2**15) -> NDArray[np.float32]:
    """Return a fixed, evenly spread sample of the values, which is enough for percentiles at any size of scan."""
    flat = values.reshape(-1)
    if len(flat) <= count:
        return flat
    # Steps of the golden ratio (times 2**32, wrapping) never fall into step with the rows.
    return flat.take((np.arange(count, dtype=np.uint32) * 2654435769).astype(np.int64) * len(flat) >> 32)


def is_hounsfield(scan: Scan, channel: int = 0) -> bool:
    """Return whether a channel is CT in Hounsfield units, by the header's modality if any, and else by the values."""
    if scan.is_2d or scan.modality not in (None, "CT"):
        return False
    values = scan.pixels[channel]
    return bool(values.min() < 0 and not _lacks_intercept(values)) if scan.modality else looks_like_hounsfield(values)


def looks_like_hounsfield(channel: NDArray[np.float32]) -> bool:
    """Return whether the values look like CT, in which air and fat lie well below zero, and tissue just above it."""
    values = sample(channel)
    is_spread = (values < -40).mean() > 0.02 and (np.abs(values - 40) < 160).mean() > 0.02
    return bool(is_spread and not _lacks_intercept(values))


def _lacks_intercept(channel: NDArray[np.float32]) -> bool:
    """Return whether CT lacks its rescale intercept, which leaves tissue about 1024 too high."""
    values = sample(channel)
    return bool((np.abs(values - 1040) < 160).mean() > 0.1 and (np.abs(values + 550) < 500).mean() < 0.002)
