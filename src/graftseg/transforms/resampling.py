"""From windows of cached slices to augmented crops, in one pass on the device."""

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
from graftseg.transforms.augmentation import IntensityChange, change_intensity, warps


@dataclass(frozen=True)
class Cut:
    """A window, as `SliceCache.read` gives it, and all that was drawn for the crop that is made of it.

    `table` (codes, structures + 1) has what each code belongs to, and last whether it is unknown. The window's
    `start`, the slice's `size` and the crop's `centre` are (x, y). `level` is taken off each channel.
    """

    planes: NDArray[np.float16]
    codes: NDArray[Any]
    table: NDArray[np.bool_]
    start: NDArray[np.intp]
    size: NDArray[np.intp]
    centre: NDArray[np.float64]
    affine: NDArray[np.float64]
    knots: NDArray[np.float32]
    intensity: IntensityChange
    level: NDArray[np.float32]


def resampled(cuts: Sequence[Cut], plan: Plan, outside: str, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Images, places, and labels (crops, structures + 1, drawn slices, H, W), of which the last marks the unknown.

    One resampling serves images and labels. Those come out soft at their edges, which keeps a boundary's place to
    a fraction of a pixel. `outside` is "zeros" or "border", for what lies beyond the slice.
    """

    def stacked(arrays: Sequence[NDArray[Any]]) -> Tensor:
        return torch.from_numpy(_padded(arrays)).to(device)

    start, size, centre = stacked([np.array([cut.start, cut.size, cut.centre], np.float32) for cut in cuts]).split(1, 1)
    side, tokens = plan.crop_px, plan.crop_px // STRIDE
    offsets = patch_coordinates(side, side).to(device)[None] * side / 2
    if any(cut.knots.any() for cut in cuts):
        offsets = offsets + warps(stacked([cut.knots for cut in cuts]), plan.augmentation, side)
    points = offsets.flatten(1, 2) @ stacked([cut.affine.T for cut in cuts]).float() + centre
    coordinates = (points * 2 / size - 1).view(-1, tokens, STRIDE, tokens, STRIDE, 2).mean((2, 4))

    planes = stacked([cut.planes for cut in cuts]).float()
    planes.view(len(cuts), plan.preprocessing.channels, -1).sub_(stacked([cut.level for cut in cuts])[..., None])
    (found,) = np.nonzero(np.any([cut.table[np.bincount(cut.codes.ravel()).nonzero()].any(0) for cut in cuts], 0))
    tables, codes = stacked([cut.table.T[found] for cut in cuts]), stacked([cut.codes for cut in cuts])
    masks = tables.gather(2, codes.long().view(len(cuts), 1, -1).expand(-1, len(found), -1))
    count, slices, height, width = codes.shape
    maps = torch.cat(
        [
            change_intensity(planes, [cut.intensity for cut in cuts]),
            masks.view(count, len(found) * slices, height, width),
        ],
        1,
    )
    if outside == "zeros" and count > 1:
        rows, columns = stacked([np.array(cut.codes.shape[1:]) for cut in cuts])[..., None, None, None].unbind(1)
        maps *= (torch.arange(height, device=device)[:, None] < rows) & (torch.arange(width, device=device) < columns)

    grid = (points - start) * points.new_tensor([2 / width, 2 / height]) - 1
    sampled = F.grid_sample(maps, grid.view(count, side, side, 2), "bilinear", outside, False)
    images, soft = sampled.tensor_split([planes.shape[1]], 1)
    labels = sampled.new_zeros(count, cuts[0].table.shape[1], slices, side, side)
    labels[:, found] = soft.unflatten(1, (len(found), slices))
    return images, coordinates, labels


def _padded(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Stacked. The smaller ones repeat their edges, which keeps their range of values."""
    shape = tuple(map(max, zip(*(array.shape for array in arrays), strict=True)))
    if all(array.shape == shape for array in arrays):
        return np.stack(arrays)
    if 0 in shape:
        return np.zeros((len(arrays), *shape), arrays[0].dtype)
    return np.stack([np.pad(array, [(0, gap) for gap in np.subtract(shape, array.shape)], "edge") for array in arrays])
