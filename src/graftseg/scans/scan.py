"""A scan in the canonical orientation, and the conversion of its label maps back to the input's orientation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from graftseg.runtime.errors import DataError
from graftseg.scans.geometry import Affine, Geometry, is_usable
from graftseg.scans.limits import MAX_VOXELS, check_size
from graftseg.scans.raster import NativeGrid, Raster


@dataclass(frozen=True, eq=False)
class Scan:
    """A 2D image or a volume, in the canonical orientation: Z runs to superior, Y to posterior and X to the left.

    Attributes:
        pixels: Contiguous, finite float32 values (C, Z, Y, X). A 2D image has Z = 1, and is upright as a viewer shows
            it.
        geometry: The position of `pixels` in the world. A 2D image has no physical spacing.
        native: The input's own grid, on which masks are written.
        may_be_time: Whether C could count the frames of a time series as well as channels.
        files: The files that the scan was read from.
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
        """DICOM's code for the modality, such as "CT" or "MR", or None if the input does not state it."""
        return self.native.modality

    @classmethod
    def from_raster(cls, raster: Raster, source: object) -> Scan:
        """Make a scan from the values of `raster`, taken as intensities. `source` names the input in messages."""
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
        """Make a scan from an array. It is a volume if `spacing_mm` or `affine` is given, and else a 2D image.

        Args:
            array: A 2D image (H, W) or (H, W, C), or a volume (X, Y, Z) or (X, Y, Z, C) in nibabel's order. The fourth
                channel of a 2D image is dropped as alpha only if it is constant.
            spacing_mm: A volume's spacing along X, Y and Z, which are taken to run to right, anterior and superior.
            affine: A volume's 4 x 4 matrix from indices to RAS millimetres, in place of `spacing_mm`.
        """
        values = read_only_numbers(array, "The array")
        if values.ndim < 2:
            raise DataError(f"The array has shape {values.shape}; a scan has at least two axes.")
        check_size("The array", values.shape, MAX_VOXELS)
        if spacing_mm is None and affine is None:
            return cls.from_raster(raster_2d(values), "The array")
        matrix = _volume_affine(spacing_mm, affine)
        if values.ndim not in (3, 4):
            raise DataError(f"The array has shape {values.shape}. A volume is (X, Y, Z) or (X, Y, Z, C).")
        native = NativeGrid(values.shape[:3], matrix, has_position=affine is not None)
        return cls.from_raster(Raster.of_volume(values.reshape(*native.shape, -1), native), "The array")

    def frames(self) -> list[Scan]:
        """Return a single-channel scan for each frame if the fourth axis could be time, and else only this scan."""
        if not self.may_be_time:
            return [self]
        return [replace(self, pixels=frame[None], may_be_time=False) for frame in self.pixels]

    def to_native(self, labels: NDArray[Any]) -> NDArray[Any]:
        """Return `labels` (Z, Y, X) or (T, Z, Y, X) in the axis order and shape of the input's array."""
        values = self._from_canonical(labels)
        ordered = values.transpose(self.native.array_axes)
        return ordered.reshape(self.native.array_shape or self.native.shape) if values.shape[3] == 1 else ordered

    def to_volume(self, labels: NDArray[Any]) -> tuple[NDArray[Any], Affine]:
        """Return `labels` as (I, J, K, T) in the input's axis order, with their affine.

        The columns of a 2D image come first, as they do in ITK.
        """
        values, native = self._from_canonical(labels), self.native
        if self.is_2d:
            affine = native.affine if native.second_affine is None else native.second_affine
            return values.swapaxes(0, 1), affine[:, [1, 0, 2, 3]]
        return values, native.affine

    def _from_canonical(self, labels: NDArray[Any]) -> NDArray[Any]:
        if labels.ndim > 4 or labels.shape[-3:] != self.geometry.shape:
            raise ValueError(f"labels of shape {labels.shape} are not on the grid {self.geometry.shape}")
        return self.native.orientation.from_canonical(labels.reshape(-1, *self.geometry.shape))


def _replace_non_finite(pixels: NDArray[np.float32], source: object) -> None:
    """Replace NaN and infinity by the channel's lowest value, since they mark what lies outside the field of view."""
    if np.isfinite([pixels.min(), pixels.max()]).all():
        return
    finite = np.isfinite(pixels)
    if not finite.any():
        raise DataError(f"{source}: every value is NaN or infinite. Export the scan again.")
    for channel, known in zip(pixels, finite, strict=True):
        channel[~known] = channel[known].min() if known.any() else 0


def read_only_numbers(array: ArrayLike, what: str) -> NDArray[Any]:
    """Return a read-only view of the caller's array of real numbers, so that a scan made from it gets a copy."""
    try:
        values = np.asarray(array).view()
    except (TypeError, ValueError) as error:
        raise DataError(f"{what} is not a regular array of numbers: {error}") from error
    if values.dtype.kind not in "biuf":
        raise DataError(f"{what} holds {values.dtype}, where real numbers are needed.")
    values.flags.writeable = False
    return values


def raster_2d(values: NDArray[Any]) -> Raster:
    """Make the raster of a 2D image from (H, W) or (H, W, C) values."""
    if values.ndim > 3 or (values.ndim == 3 and values.shape[2] > 4):
        raise DataError(
            f"The array has shape {values.shape} and no spacing. A 2D image is (H, W) or (H, W, C) with up to "
            "4 channels; for a volume or more channels, give spacing_mm or affine."
        )
    height, width = values.shape[:2]
    channels = np.moveaxis(values.reshape(1, height, width, -1), 3, 0)
    if len(channels) == 4 and (channels[3] == channels[3, 0, 0, 0]).all():
        channels = channels[:3]
    return Raster(channels, NativeGrid.of_2d_image(height, width))


def _volume_affine(spacing_mm: Sequence[float] | None, affine: ArrayLike | None) -> Affine:
    if spacing_mm is not None and affine is not None:
        raise DataError("Give spacing_mm or affine, not both: an affine holds the spacing.")
    if affine is not None:
        matrix = read_only_numbers(affine, "affine").astype(np.float64)
        if not is_usable(matrix):
            raise DataError("affine must be a finite 4 x 4 matrix with three independent axes.")
        return matrix
    steps = read_only_numbers(spacing_mm if spacing_mm is not None else (), "spacing_mm")
    if steps.shape != (3,) or not (np.isfinite(steps) & (steps > 0)).all():
        raise DataError(f"spacing_mm is {spacing_mm}. Give three positive numbers, or none for a 2D image.")
    return np.diag([*steps.tolist(), 1.0])
