"""Compute every metric for one structure in one case, with the rules for empty masks."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from graftseg.labels.maps import Mask
from graftseg.metrics.overlap import dice
from graftseg.metrics.surface import asd, hd95, surface_dice, surface_distances
from graftseg.runtime.errors import DataError, GraftsegError

DEFAULT_TOLERANCE_MM = 2.0

Unit = Literal["mm", "px"]


@dataclass(frozen=True)
class Score:
    """The scores of one structure in one case. Both Dice scores are in percent, and `hd95` and `asd` are in `unit`.

    None means undefined. All four metrics are undefined if the reference is empty, and the two distances are if only
    the prediction is.
    """

    case: str
    structure: str
    dice: float | None
    hd95: float | None
    asd: float | None
    surface_dice: float | None
    predicted_voxels: int
    reference_voxels: int
    unit: Unit

    @property
    def missed(self) -> bool:
        """Whether the reference holds the structure, and the prediction is empty."""
        return self.reference_voxels > 0 and self.predicted_voxels == 0

    @property
    def false_positive(self) -> bool:
        """Whether the structure was predicted, although the reference lacks it."""
        return self.reference_voxels == 0 and self.predicted_voxels > 0

    def with_dice(self, percent: float) -> Score:
        """Return the score of another prediction of the same reference, of which only the Dice `percent` is known."""
        return replace(self, dice=percent if self.reference_voxels else None, hd95=None, asd=None, surface_dice=None)


def score(
    case: str,
    structure: str,
    predicted: Mask,
    reference: Mask,
    spacing_mm: tuple[float, float, float] | None,
    tolerance_mm: float = DEFAULT_TOLERANCE_MM,
) -> Score:
    """Compare a predicted mask with its reference.

    Args:
        case: The name of the case.
        structure: The name of the structure.
        predicted: The predicted boolean mask (Z, Y, X).
        reference: The reference mask, on the same grid.
        spacing_mm: The spacing along Z, Y and X, or None for a 2D image, which is measured in pixels.
        tolerance_mm: The tolerance of the surface Dice. For a 2D image it is in pixels.
    """
    if not 0 <= tolerance_mm < math.inf:
        raise GraftsegError(f"The surface Dice tolerance is {tolerance_mm}. Give a distance of 0 or more.")
    if predicted.shape != reference.shape:
        raise DataError(
            f"{case}: the prediction has shape {predicted.shape} and the reference {reference.shape}. "
            "Resample the prediction onto the reference's grid."
        )
    shape, spacing = _without_flat_axes(case, reference.shape, spacing_mm)
    predicted = np.asarray(predicted, dtype=np.bool_).reshape(shape)
    reference = np.asarray(reference, dtype=np.bool_).reshape(shape)

    counted = Score(
        case=case,
        structure=structure,
        dice=None,
        hd95=None,
        asd=None,
        surface_dice=None,
        predicted_voxels=int(np.count_nonzero(predicted)),
        reference_voxels=int(np.count_nonzero(reference)),
        unit="px" if spacing_mm is None else "mm",
    )
    if counted.reference_voxels == 0:
        return counted
    if counted.missed:
        return replace(counted, dice=0.0, surface_dice=0.0)
    distances = surface_distances(predicted, reference, spacing)
    return replace(
        counted,
        dice=dice(predicted, reference),
        hd95=hd95(distances),
        asd=asd(distances),
        surface_dice=surface_dice(distances, tolerance_mm),
    )


def _without_flat_axes(
    case: str, shape: tuple[int, ...], spacing_mm: tuple[float, ...] | None
) -> tuple[list[int], list[float]]:
    """Return the shape and spacing without axes of length 1, along which every voxel would count as surface."""
    spacing = (1.0,) * len(shape) if spacing_mm is None else spacing_mm
    axes = [(length, float(step)) for length, step in zip(shape, spacing, strict=True) if length != 1]
    if not all(0 < step < math.inf for _, step in axes):
        raise DataError(f"{case}: the spacing is {spacing} mm. Set positive voxel sizes in its header.")
    axes = axes or [(1, 1.0)]
    return [length for length, _ in axes], [step for _, step in axes]
