"""Preprocessing: a scan becomes normalised slices at the plan's pixel size, in training and in prediction."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from graftseg.config.preprocessing import MAX_SLICE_PX, Preprocessing, Window
from graftseg.networks.contract import round_to_stride
from graftseg.runtime.errors import DataError
from graftseg.scans import Geometry, Scan
from graftseg.scans.modality import acquired_axis, sample

_KNEE = 3.0
"""Values are linear to about this many spreads, and then compressed, so a hot spot is not clipped.

Stored weights, the router's features and the ONNX export all depend on it.
"""

_CHUNK_VOXELS = 2**19


@dataclass(frozen=True)
class Slicing:
    """Where a scan's slices are: `count` of them across `axis`, `gap_mm` apart.

    `native_px` is a slice's height and width in the scan's pixels, and `extent_px` in the plan's.
    """

    axis: int
    count: int
    gap_mm: float
    native_px: tuple[int, int]
    extent_px: tuple[float, float]

    @classmethod
    def of(cls, scan: Scan, preprocessing: Preprocessing) -> Slicing:
        axis = acquired_axis(scan) if preprocessing.slice_axis is None else preprocessing.slice_axis
        count, height, width = np.moveaxis(scan.pixels[0], axis, 0).shape
        spacing = list(scan.geometry.spacing_mm)
        gap_mm = spacing.pop(axis)
        pixel = preprocessing.pixel_mm or (height * width) ** 0.5 / (preprocessing.side_px or 1)
        extent = height * spacing[0] / pixel, width * spacing[1] / pixel
        if max(extent) > MAX_SLICE_PX:
            raise DataError(
                f"A scan of {scan.geometry} would give slices of {max(extent):.0f} pixels, and the limit is "
                f"{MAX_SLICE_PX}. Check the spacing and its unit in the header."
            )
        return cls(axis, count, gap_mm, (height, width), extent)

    def input_px(self, more_px: int = 0) -> tuple[int, int]:
        """Return the height and width at which the network is given a whole slice."""
        height, width = (round_to_stride(side + more_px) for side in self.extent_px)
        return height, width

    def neighbours(self, index: int, preprocessing: Preprocessing) -> list[int]:
        """Return the indices of a slice's context slices, itself included. The ends of the scan are repeated."""
        return [min(max(index + round(mm / self.gap_mm), 0), self.count - 1) for mm in preprocessing.context_mm]


def incompatibility(scan: Scan, preprocessing: Preprocessing) -> str | None:
    """Return the reason why an expert with this preprocessing cannot read the scan, or None if it can."""
    return _mismatch(scan.is_2d, len(scan.pixels), preprocessing)


def reads_same_scans(preprocessing: Preprocessing, other: Preprocessing) -> bool:
    """Return whether experts with these two preprocessings can read the same scans."""
    return not _mismatch(other.is_2d, other.channels, preprocessing)


def _mismatch(is_2d: bool, channels: int, preprocessing: Preprocessing) -> str | None:
    if is_2d != preprocessing.is_2d:
        return "it takes volumes, not 2D images" if is_2d else "it takes 2D images, not volumes"
    if channels != preprocessing.channels and not (is_2d and {channels, preprocessing.channels} == {1, 3}):
        return f"it takes {preprocessing.channels} channel(s), not {channels}"
    return None


def _own_window(values: NDArray[np.float32]) -> Window:
    """Return a window from a scan's own statistics. They leave out its lowest value, which is often padding."""
    sampled = sample(values).astype(np.float64)
    low, high = float(values.min()), float(values.max())
    if (sampled > sampled.min()).any():
        inside = sampled[sampled > sampled.min()]
        bounds = np.percentile(inside, [0.5, 99.5])
        low = max(low, 2 * bounds[0] - bounds[1])
        sampled = inside.clip(*bounds)
    return Window(low=low, high=high, centre=sampled.mean(), spread=sampled.std() or (high - low) or 1.0)


def normalised(
    scan: Scan,
    fixed_windows: Sequence[Window | None],
    axis: int,
    size_px: tuple[int, int],
    indices: list[int] | None = None,
) -> Tensor:
    """Return normalised slices (slices, channels, *size_px): all those across `axis`, or those at `indices`."""
    pixels = scan.pixels
    if scan.is_2d and len(pixels) == 3 and len(fixed_windows) == 1:
        pixels = pixels.mean(0, keepdims=True)
    if scan.is_2d and len(pixels) in (1, 3):  # one window for all colour channels keeps their balance
        windows = [fixed_windows[0] or _own_window(pixels)] * len(pixels)
    else:
        windows = [fixed or _own_window(channel) for fixed, channel in zip(fixed_windows, pixels, strict=True)]
    low, high, centre, spread = torch.tensor(
        [[window.low, window.high, window.centre, window.spread] for window in windows]
    ).T[..., None, None]
    slices = torch.from_numpy(pixels).movedim(axis + 1, 0)
    slices = slices if indices is None else slices[indices]
    out = torch.empty(len(slices), len(pixels), *size_px)
    step = max(1, _CHUNK_VOXELS // slices[0].numel())
    for chunk, target in zip(slices.split(step), out.split(step), strict=True):
        resized = F.interpolate(chunk.clamp(low, high), size_px, mode="bilinear", antialias=True)
        torch.mul(_asinh(resized.sub_(centre).div_(spread * _KNEE)), _KNEE, out=target)
    return out.expand(-1, len(fixed_windows), -1, -1)


def _asinh(values: Tensor) -> Tensor:
    """Return the inverse hyperbolic sine. PyTorch's own uses no vector instructions, and takes five times as long."""
    size = values.abs()
    return size.hypot(size.new_ones(())).add_(size).log_().copysign_(values)


SOFT_TISSUE = Window(low=-125, high=275, centre=20, spread=100)


def cropped(scan: Scan, box: Sequence[slice]) -> Scan:
    """Return a part of a scan, perhaps with a step. It is for the network: it cannot be written on the input's grid."""
    pixels, steps = np.ascontiguousarray(scan.pixels[:, *box]), [side.step or 1 for side in box]
    z, y, x = pixels.shape[1:]
    return replace(scan, pixels=pixels, geometry=Geometry((z, y, x), scan.geometry.affine @ np.diag([*steps, 1.0])))
