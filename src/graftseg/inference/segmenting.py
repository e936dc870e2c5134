"""One network's drawing of one scan: find where to look, sweep it, and label it on the scan's own grid."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from graftseg.devices import Compute
from graftseg.inference.cleanup import Box, boxes, drop_strays
from graftseg.inference.drawing import Drawing, LabelMap
from graftseg.inference.nesting import ancestors, within
from graftseg.inference.slicing import Slicing, normalised
from graftseg.inference.sweeping import Sweep
from graftseg.inference.tiling import Network
from graftseg.networks.segmenter import STRIDE
from graftseg.scans import Scan
from graftseg.store.plan import View
from graftseg.store.records import Structure

_MARGIN_PX = 16
_NEGLIGIBLE = 0.018  # a structure whose chances all lie below this is not worth resampling


@torch.no_grad()
def segment(
    scan: Scan,
    network: Network,
    view: View,
    structures: Sequence[Structure],
    parents: Mapping[str, str],
    compute: Compute,
) -> Drawing:
    """`structures` are the network's heads."""
    names = [structure.name for structure in structures]
    depths = torch.tensor([len(set(ancestors(name, parents)) & set(names)) for name in names], device=compute.device)
    slicing = Slicing.of(scan, view)
    # A slice is stretched a little, to a whole number of tokens.
    height, width = (max(1, round(side / STRIDE)) * STRIDE for side in slicing.extent_px)
    sweep = Sweep(network, view, slicing, normalised(scan, view, slicing.axis, (height, width)), compute)
    indices, window = _locate(sweep, structures, parents, depths)
    border = (window[1].start, width - window[1].stop, window[0].start, height - window[0].stop)

    labels: LabelMap = np.zeros(scan.geometry.shape, np.min_scalar_type(len(structures)))
    layers = {place: np.zeros(labels.shape, bool) for place, each in enumerate(structures) if each.overlaps}
    for index, chances in sweep.every_slice(indices, window):
        at = (slice(None),) * slicing.axis + (index,)
        _draw(chances, border, depths, view.threshold, labels[at], {place: mask[at] for place, mask in layers.items()})
    drop_strays(labels, structures, parents)
    return Drawing(names, labels, {names[place]: mask for place, mask in layers.items()})


def _locate(
    sweep: Sweep, structures: Sequence[Structure], parents: Mapping[str, str], depths: Tensor
) -> tuple[range, Box]:
    """The slices, and the rows and columns of them, that are worth drawing."""
    locating, count, (height, width) = sweep.view.locating, sweep.slicing.count, sweep.slices.shape[2:]
    everywhere = range(count), (slice(0, height), slice(0, width))
    if not locating or not (locating.frame or all(structure.single_piece for structure in structures)):
        return everywhere
    step = min(max(round(locating.gap_mm / sweep.slicing.gap_mm), 1), count)
    sparse = list(range(step // 2, count, step))
    rough = np.zeros((len(sparse), height, width), np.min_scalar_type(len(structures)))
    for target, (_, chances) in zip(rough, sweep.single(sparse, everywhere[1]), strict=True):
        _draw(chances, (0, 0, 0, 0), depths, sweep.view.threshold, target, {})
    drop_strays(rough, structures, parents)
    names = [structure.name for structure in structures]
    found = boxes(rough, [np.flatnonzero(within(name, names, parents)) + 1 for name in names])
    if not all(found[names.index(name)] for name in locating.frame or names):
        return everywhere  # an organ that was not found could lie anywhere
    (box,) = boxes(rough, [np.arange(len(names)) + 1])
    assert box
    # The slices go on to the next ones that were seen to be empty, and as far again.
    first, last = sparse[box[0].start] - 2 * step, sparse[box[0].stop - 1] + 2 * step
    indices = range(max(first + 1, 0), min(last, count)) if locating.skips_slices else range(count)
    return indices, (_widened(box[1], locating.window_px, height), _widened(box[2], locating.window_px, width))


def _widened(span: slice, least_px: int, limit: int) -> slice:
    """By a margin, and to whole tokens."""
    side = min(math.ceil(max(span.stop - span.start + 2 * _MARGIN_PX, least_px) / STRIDE) * STRIDE, limit)
    first = min(max((span.start + span.stop - side) // 2, 0), limit - side)
    return slice(first, first + side)


def _draw(
    chances: Tensor,
    border: Sequence[int],
    depths: Tensor,
    threshold: float,
    target: LabelMap,
    layers: Mapping[int, NDArray[np.bool_]],
) -> None:
    """Fill one slice from chances (structures, h, w): the innermost likely structure, else the likeliest.

    Each of `layers` gets its structure wherever that is likely.
    """
    (present,) = torch.where(chances.amax((1, 2)) > _NEGLIGIBLE)
    if not len(present):
        return
    chances = F.interpolate(F.pad(chances[present][None], border), target.shape, mode="bilinear")[0]
    depths = depths[present]
    # Summed, so that no gap opens where two neighbours share a pixel and neither has half of it.
    rows, columns = torch.where((chances[depths == 0].sum(0) > threshold) | (chances.amax(0) > threshold))
    inside = chances[:, rows, columns].T
    winners = present[(inside + depths * (inside > threshold)).argmax(1)] + 1
    target[rows.cpu().numpy(), columns.cpu().numpy()] = winners.cpu().numpy()
    for row, place in enumerate(present.tolist()):
        if place in layers:
            layers[place][...] = (chances[row] > threshold).cpu().numpy()
