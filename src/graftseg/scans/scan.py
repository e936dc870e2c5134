"""A scan in the inside orientation, and the way back to the input's own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from graftseg.runtime.errors import DataError
from graftseg.scans.geometry import Affine, Geometry, is_usable
from graftseg.scans.limits import MAX_VOXELS, check_size
from graftseg.scans.orientation import Orientation
from graftseg.scans.raster import NativeGrid, Raster


@dataclass(frozen=True, eq=False)
class Scan:
    """Contiguous, finite float32 `pixels` (C, Z, Y, X). Z runs to superior, Y to posterior, X to the left.

    A picture has Z = 1, stands as a viewer shows it, and has no physical spacing. `files` are those read.
    """

    pixels: NDArray[np.float32]
    geometry: Geometry
    native: NativeGrid
    may_be_time: bool = False
    files: tuple[Path, ...] = ()

    @property
    def is_2d(self) -> bool:
        return self.native.is_2d

    @property
    def modality(self) -> str | None:
        """DICOM's code for it, such as "CT" or "MR". None where the input does not say."""
        return self.native.modality

    @classmethod
    def from_raster(cls, raster: Raster, source: object) -> Scan:
        """Take a file's values as intensities. `source` names it in messages."""
        with np.errstate(over="ignore"):
            pixels = np.require(raster.intensities(), np.float32, ["C_CONTIGUOUS", "WRITEABLE"])
        if raster.values.dtype.kind == "f":
            _replace_non_finite(pixels, source)
        return cls(pixels, raster.native.geometry, raster.native, raster.may_be_time)

    @classmethod
    def from_array(
        cls,
        array: ArrayLike,
        spacing_mm: Sequence[float] | None = None,
        *,
        affine: ArrayLike | None = None,
    ) -> Scan:
        """A picture (H, W) or (H, W, C); or, given its spacing or affine, a volume (X, Y, Z) or (X, Y, Z, C).

        A volume is in nibabel's order. With `spacing_mm` its axes are taken to run to right, anterior and
        superior. A picture's fourth channel is dropped as alpha only where it is constant.
        """
        values = borrowed_numbers(array, "The array")
        if values.ndim < 2:
            raise DataError(f"The array has shape {values.shape}; a scan has at least two axes.")
        check_size("The array", values.shape, MAX_VOXELS)
        if spacing_mm is None and affine is None:
            return cls.from_raster(raster_2d(values), "The array")
        raster = _volume_raster(values, _volume_affine(spacing_mm, affine), is_placed=affine is not None)
        return cls.from_raster(raster, "The array")

    def frames(self) -> list[Scan]:
        """One single-channel scan for each entry of a fourth axis that could be time; else this scan."""
        if not self.may_be_time:
            return [self]
        return [replace(self, pixels=frame[None], may_be_time=False) for frame in self.pixels]

    def to_native(self, labels: NDArray[Any]) -> NDArray[Any]:
        """Turn (Z, Y, X) or (T, Z, Y, X) into the axis order and shape of the input's array."""
        values = self._outward(labels)
        ordered = values.transpose(self.native.array_axes)
        return ordered.reshape(self.native.array_shape or self.native.shape) if values.shape[3] == 1 else ordered

    def to_volume(self, labels: NDArray[Any]) -> tuple[NDArray[Any], Affine]:
        """The same as (I, J, K, T), with its affine. A picture's columns come first, as ITK has them."""
        values, native = self._outward(labels), self.native
        if self.is_2d:
            affine = native.affine if native.second_affine is None else native.second_affine
            return values.swapaxes(0, 1), affine[:, [1, 0, 2, 3]]
        return values, native.affine

    def _outward(self, labels: NDArray[Any]) -> NDArray[Any]:
        if labels.ndim > 4 or labels.shape[-3:] != self.geometry.shape:
            raise ValueError(f"labels of shape {labels.shape} are not on the grid {self.geometry.shape}")
        return self.native.orientation.outward(labels.reshape(-1, *self.geometry.shape))


def _replace_non_finite(pixels: NDArray[np.float32], source: object) -> None:
    """NaN marks what lies outside the field of view, so it takes its channel's darkest value."""
    if np.isfinite([pixels.min(), pixels.max()]).all():
        return
    finite = np.isfinite(pixels)
    if not finite.any():
        raise DataError(f"{source}: every value is NaN or infinite. Export the scan again.")
    for channel, known in zip(pixels, finite, strict=True):
        channel[~known] = channel[known].min() if known.any() else 0


def borrowed_numbers(array: ArrayLike, what: str) -> NDArray[Any]:
    """A read-only view of the caller's array, so that a scan made from it gets a copy."""
    try:
        values = np.asarray(array).view()
    except (TypeError, ValueError) as error:
        raise DataError(f"{what} is not a regular array of numbers: {error}") from error
    if values.dtype.kind not in "biuf":
        raise DataError(f"{what} holds {values.dtype}, where real numbers are needed.")
    values.flags.writeable = False
    return values


def raster_2d(values: NDArray[Any]) -> Raster:
    """(H, W) or (H, W, C) values as a picture."""
    if values.ndim > 3 or (values.ndim == 3 and values.shape[2] > 4):
        raise DataError(
            f"The array has shape {values.shape} and no spacing. A picture is (H, W) or (H, W, C) with up to "
            "4 channels; for a volume or more channels, give spacing_mm or affine."
        )
    height, width = values.shape[:2]
    channels = np.moveaxis(values.reshape(1, height, width, -1), 3, 0)
    if len(channels) == 4 and (channels[3] == channels[3, 0, 0, 0]).all():
        channels = channels[:3]
    return Raster(channels, NativeGrid.of_picture(height, width))


def _volume_affine(spacing_mm: Sequence[float] | None, affine: ArrayLike | None) -> Affine:
    if spacing_mm is not None and affine is not None:
        raise DataError("Give spacing_mm or affine, not both: an affine holds the spacing.")
    if affine is not None:
        matrix = borrowed_numbers(affine, "affine").astype(np.float64)
        if not is_usable(matrix):
            raise DataError("affine must be a finite 4 x 4 matrix with three independent axes.")
        return matrix
    steps = borrowed_numbers(spacing_mm if spacing_mm is not None else (), "spacing_mm")
    if steps.shape != (3,) or not (np.isfinite(steps) & (steps > 0)).all():
        raise DataError(f"spacing_mm is {spacing_mm}. Give three positive numbers, or none for a picture.")
    return np.diag([*steps.tolist(), 1.0])


def _volume_raster(values: NDArray[Any], affine: Affine, is_placed: bool) -> Raster:
    if values.ndim not in (3, 4):
        raise DataError(f"The array has shape {values.shape}. A volume is (X, Y, Z) or (X, Y, Z, C).")
    native = NativeGrid(values.shape[:3], affine, Orientation.nearest(affine), is_placed=is_placed)
    channels = native.orientation.inward(values.reshape(*native.shape, -1))
    return Raster(channels, native, may_be_time=len(channels) > 1)
