"""One expert's label map of one scan. Only a few slices' probabilities exist at any time."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from graftseg.devices import Compute
from graftseg.inference.cleanup import Box, boxes, drop_strays
from graftseg.inference.joining import LabelMap
from graftseg.inference.nesting import ancestors, within
from graftseg.inference.slicing import Slicing, normalised
from graftseg.inference.tiling import tiled_logits
from graftseg.networks.segmenter import STRIDE, Segmenter
from graftseg.networks.vit import even_places
from graftseg.scans import Scan
from graftseg.store.plan import View
from graftseg.store.records import Structure

_BATCH_PX = {"cpu": 2**18, "cuda": 2**22}
_MARGIN_PX = 16
_NEGLIGIBLE = -4.0  # a structure whose logits all lie below this is not worth resampling


@torch.no_grad()
def segment(
    scan: Scan,
    network: Segmenter,
    view: View,
    structures: Sequence[Structure],
    parents: Mapping[str, str],
    compute: Compute,
) -> LabelMap:
    """(Z, Y, X) on the scan's grid: 0, or 1 + the index in `structures`."""
    names = [structure.name for structure in structures]
    depths = torch.tensor([len(set(ancestors(name, parents)) & set(names)) for name in names], device=compute.device)
    slicing = Slicing.of(scan, view)
    # A slice is stretched a little, to a whole number of tokens.
    height, width = (max(1, round(side / STRIDE)) * STRIDE for side in slicing.extent_px)
    slices = normalised(scan, view, slicing.axis, (height, width))
    places = even_places(height, width).to(compute.device)

    def fill(targets: LabelMap, indices: range, window: Box) -> None:
        """Draw the slices at `indices` into `targets`, looking only within the window."""
        rows, columns = window
        seen = F.avg_pool2d(places[window].permute(2, 0, 1), STRIDE).permute(1, 2, 0)
        border = (columns.start, width - columns.stop, rows.start, height - rows.stop)
        step = max(1, _BATCH_PX[compute.device.type] // places[window][..., 0].numel())
        for start in range(0, len(indices), step):
            shown = torch.tensor([slicing.neighbours(index, view) for index in indices[start : start + step]])
            planes = slices[..., rows, columns][shown].transpose(1, 2).flatten(1, 2).to(compute.device)
            with compute.autocast():
                views = [tiled_logits(network, planes.flip(axes), seen).flip(axes) for axes in view.flips]
            for target, logits in zip(targets[start:], torch.stack(views).mean(0), strict=False):
                _draw(logits, border, depths, target)

    labels: LabelMap = np.zeros(scan.geometry.shape, np.min_scalar_type(len(structures)))
    window: Box = (slice(0, height), slice(0, width))
    if view.locating and all(structure.single_piece for structure in structures):
        step = min(max(round(view.locating.gap_mm / slicing.gap_mm), 1), slicing.count)
        sparse = range(step // 2, slicing.count, step)
        rough = np.zeros((len(sparse), height, width), labels.dtype)
        fill(rough, sparse, window)
        drop_strays(rough, structures, parents)
        found = boxes(rough, [np.flatnonzero(within(name, names, parents)) + 1 for name in names])
        if all(found):  # a structure that was not found could lie anywhere
            window = _around([box for box in found if box], view.locating.window_px, (height, width))
    fill(np.moveaxis(labels, slicing.axis, 0), range(slicing.count), window)
    drop_strays(labels, structures, parents)
    return labels


def _around(found: Sequence[Box], least_px: int, size_px: tuple[int, int]) -> Box:
    """The rows and columns of a window of whole tokens that holds these boxes, with a margin."""
    window = []
    for axis, limit in enumerate(size_px, 1):
        start, stop = min(box[axis].start for box in found), max(box[axis].stop for box in found)
        side = min(math.ceil(max(stop - start + 2 * _MARGIN_PX, least_px) / STRIDE) * STRIDE, limit)
        first = min(max((start + stop - side) // 2, 0), limit - side)
        window.append(slice(first, first + side))
    return tuple(window)


def _draw(logits: Tensor, border: Sequence[int], depths: Tensor, target: LabelMap) -> None:
    """Fill one slice from logits (structures, h, w): the innermost likely structure, else the likeliest."""
    (present,) = torch.where(logits.amax((1, 2)) > _NEGLIGIBLE)
    if not len(present):
        return
    chances = F.interpolate(F.pad(logits[present][None].sigmoid(), border), target.shape, mode="bilinear")[0]
    depths = depths[present]
    # Summed, so that no gap opens where two neighbours share a pixel and neither has half of it.
    rows, columns = torch.where((chances[depths == 0].sum(0) > 0.5) | (chances.amax(0) > 0.5))
    inside = chances[:, rows, columns].T
    winners = present[(inside + depths * (inside > 0.5)).argmax(1)] + 1
    target[rows.cpu().numpy(), columns.cpu().numpy()] = winners.cpu().numpy()
