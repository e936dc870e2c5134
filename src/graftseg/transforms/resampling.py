"""Resampling parts of cached slices to augmented crops, in one pass on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from graftseg.config.plan import Plan
from graftseg.networks.contract import STRIDE, patch_coordinates
from graftseg.transforms.augmentation import IntensityChange, change_intensity, displacement_fields
from graftseg.transforms.randomness import RunGenerator


@dataclass(frozen=True)
class RawCrop:
    """A part of a slice, as `SliceCache.read` returns it, with the augmentation that was sampled for its crop.

    `table` (codes, structures + 1) says which structures each code belongs to, and last whether it is unknown. The
    part's `start`, the slice's `size` and the crop's `centre` are (x, y). `organ_median` has a value for each channel.
    """

    planes: NDArray[np.float16]
    codes: NDArray[Any]
    table: NDArray[np.bool_]
    start: NDArray[np.intp]
    size: NDArray[np.intp]
    centre: NDArray[np.float64]
    affine: NDArray[np.float64]
    control_points: NDArray[np.float32]
    intensity: IntensityChange
    organ_median: NDArray[np.float32]


def resample_and_augment(
    crops: Sequence[RawCrop], plan: Plan, padding_mode: str, device: torch.device, rng: RunGenerator
) -> tuple[Tensor, Tensor, Tensor]:
    """Return images, patch coordinates, and labels (crops, structures + 1, predicted slices, H, W).

    The last label marks unknown pixels. Labels are interpolated along with the images, so their edges are soft, which
    keeps a boundary's position to a fraction of a pixel. `padding_mode` is "zeros" or "border", as in `grid_sample`.
    """

    def stacked(arrays: Sequence[NDArray[Any]]) -> Tensor:
        return torch.from_numpy(_padded(arrays)).to(device)

    positions = stacked([np.array([crop.start, crop.size, crop.centre], np.float32) for crop in crops])
    start, size, centre = positions.split(1, 1)
    side, tokens = plan.crop_px, plan.crop_px // STRIDE
    offsets = patch_coordinates(side, side).to(device)[None] * side / 2
    if any(crop.control_points.any() for crop in crops):
        offsets = offsets + displacement_fields(
            stacked([crop.control_points for crop in crops]), plan.augmentation, side
        )
    points = offsets.flatten(1, 2) @ stacked([crop.affine.T for crop in crops]).float() + centre
    coordinates = (points * 2 / size - 1).view(-1, tokens, STRIDE, tokens, STRIDE, 2).mean((2, 4))

    planes = stacked([crop.planes for crop in crops]).float()
    medians = stacked([crop.organ_median for crop in crops])
    planes.view(*medians.shape, -1).sub_(medians[..., None])
    planes = change_intensity(planes, [crop.intensity for crop in crops], rng)

    # Only the structures that some crop shows are resampled.
    is_shown = [crop.table[np.bincount(crop.codes.ravel()).nonzero()].any(0) for crop in crops]
    (present,) = np.nonzero(np.any(is_shown, 0))
    tables, codes = stacked([crop.table.T[present] for crop in crops]), stacked([crop.codes for crop in crops])
    count, slices, height, width = codes.shape
    masks = tables.gather(2, codes.long().view(count, 1, -1).expand(-1, len(present), -1))
    maps = torch.cat([planes, masks.view(count, len(present) * slices, height, width)], 1)
    if padding_mode == "zeros" and count > 1:  # `_padded` has repeated the smaller crops' edges
        rows, columns = stacked([np.array(crop.codes.shape[1:]) for crop in crops])[..., None, None, None].unbind(1)
        maps *= (torch.arange(height, device=device)[:, None] < rows) & (torch.arange(width, device=device) < columns)

    grid = (points - start) * points.new_tensor([2 / width, 2 / height]) - 1
    sampled = F.grid_sample(maps, grid.view(count, side, side, 2), "bilinear", padding_mode, False)
    images, soft = sampled.tensor_split([planes.shape[1]], 1)
    labels = sampled.new_zeros(count, crops[0].table.shape[1], slices, side, side)
    labels[:, present] = soft.unflatten(1, (len(present), slices))
    return images, coordinates, labels


def _padded(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Stack arrays. The smaller ones are padded with their edges, which keeps their range of values."""
    shape = tuple(map(max, zip(*(array.shape for array in arrays), strict=True)))
    if all(array.shape == shape for array in arrays):
        return np.stack(arrays)
    return np.stack([np.pad(array, [(0, gap) for gap in np.subtract(shape, array.shape)], "edge") for array in arrays])
