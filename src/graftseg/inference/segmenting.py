"""One expert's label map of one scan. Only a few slices' probabilities exist at any time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from graftseg.devices import Compute
from graftseg.inference.cleanup import drop_strays
from graftseg.inference.nesting import ancestors, within
from graftseg.inference.slicing import Slicing, normalised
from graftseg.inference.tiling import tiled_logits
from graftseg.networks.segmenter import STRIDE, Segmenter
from graftseg.scans import Scan
from graftseg.store.plan import View
from graftseg.store.records import Structure

_BATCH_PX = {"cpu": 2**18, "cuda": 2**22}
_NEGLIGIBLE = -4.0  # a structure whose logits all lie below this is not worth resampling


@torch.no_grad()
def segment(
    scan: Scan,
    network: Segmenter,
    view: View,
    structures: Sequence[Structure],
    parents: Mapping[str, str],
    compute: Compute,
) -> NDArray[np.unsignedinteger[Any]]:
    """(Z, Y, X) on the scan's grid: 0, or 1 + the index in `structures`."""
    names = [structure.name for structure in structures]
    depths = torch.tensor([len(set(ancestors(name, parents)) & set(names)) for name in names])
    slicing = Slicing.of(scan, view)
    height, width = working_size(slicing)
    slices = normalised(scan, view, slicing.axis, (height, width))
    labels = np.zeros(scan.geometry.shape, np.min_scalar_type(len(structures)))
    labels_by_slice = np.moveaxis(labels, slicing.axis, 0)
    for batch in torch.arange(slicing.count).split(
        max(1, _BATCH_PX[compute.device.type] // (height * width))
    ):
        shown = torch.tensor([slicing.neighbours(index, view) for index in batch.tolist()])
        planes = slices[shown].transpose(1, 2).flatten(1, 2).to(compute.device)
        with compute.autocast():
            views = [tiled_logits(network, planes.flip(axes)).flip(axes) for axes in view.flips]
        logits = torch.stack(views).mean(0)
        for index, plane in zip(batch.tolist(), logits, strict=True):
            _draw(plane, depths.to(plane.device), labels_by_slice[index])
    groups = [np.flatnonzero(within(s.name, names, parents)) + 1 for s in structures if s.single_piece]
    drop_strays(labels, groups)
    return labels


def working_size(slicing: Slicing) -> tuple[int, int]:
    """A slice is stretched a little, to a whole number of tokens."""
    height, width = (max(1, round(side / STRIDE)) * STRIDE for side in slicing.extent_px)
    return height, width


def _draw(logits: Tensor, depths: Tensor, target: NDArray[np.unsignedinteger[Any]]) -> None:
    """Fill one slice from logits (structures, h, w): the innermost likely structure, else the likeliest."""
    (present,) = torch.where(logits.amax((1, 2)) > _NEGLIGIBLE)
    if not len(present):
        return
    chances = F.interpolate(logits[present][None].sigmoid(), target.shape, mode="bilinear")[0]
    depths = depths[present]
    # Summed, so that no gap opens where two neighbours share a pixel and neither has half of it.
    rows, columns = torch.where((chances[depths == 0].sum(0) > 0.5) | (chances.amax(0) > 0.5))
    inside = chances[:, rows, columns].T
    winners = present[(inside + depths * (inside > 0.5)).argmax(1)] + 1
    target[rows.cpu().numpy(), columns.cpu().numpy()] = winners.cpu().numpy()
