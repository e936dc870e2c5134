"""One network's drawing of one scan: find where to look, sweep it, and label it on the scan's own grid."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from graftseg.devices import Compute
from graftseg.inference.cleanup import drop_strays
from graftseg.inference.drawing import Drawing, LabelMap
from graftseg.inference.locating import windows_from
from graftseg.inference.nesting import ancestors
from graftseg.inference.slicing import Slicing, normalised
from graftseg.inference.sweeping import Sweep
from graftseg.inference.tiling import Network
from graftseg.networks.segmenter import STRIDE
from graftseg.scans import Scan
from graftseg.store.plan import View
from graftseg.store.records import Structure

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
    windows = sweep.whole(range(slicing.count))
    if view.locating and (view.locating.frame or all(structure.single_piece for structure in structures)):
        sparse, rough = _first_look(sweep, view.locating.gap_mm, depths)
        drop_strays(rough, structures, parents)
        windows = windows_from(rough, sparse, view.locating, structures, parents) or windows
        if view.levelled_by and (organ := Drawing(names, rough).mask(view.levelled_by, parents)).any():
            values = sweep.slices[list(sparse)].movedim(1, -1)[torch.from_numpy(organ)]
            sweep.slices.sub_(values.median(0).values[:, None, None])

    labels: LabelMap = np.zeros(scan.geometry.shape, np.min_scalar_type(len(structures)))
    layers = {place: np.zeros(labels.shape, bool) for place, each in enumerate(structures) if each.overlaps}
    for index, chances in sweep.every_slice(windows):
        at = (slice(None),) * slicing.axis + (index,)
        _draw(chances, depths, view.threshold, labels[at], {place: mask[at] for place, mask in layers.items()})
    drop_strays(labels, structures, parents)
    return Drawing(names, labels, {names[place]: mask for place, mask in layers.items()})


def _first_look(sweep: Sweep, gap_mm: float, depths: Tensor) -> tuple[range, LabelMap]:
    """Slices this far apart, and their maps at the network's size."""
    count = sweep.slicing.count
    step = min(max(round(gap_mm / sweep.slicing.gap_mm), 1), count)
    sparse = range(step // 2, count, step)
    rough = np.zeros((len(sparse), *sweep.slices.shape[2:]), np.min_scalar_type(len(depths)))
    for target, (_, chances) in zip(rough, sweep.single(sweep.whole(sparse)), strict=True):
        _draw(chances, depths, sweep.view.threshold, target, {})
    return sparse, rough


def _draw(
    chances: Tensor,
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
    chances = F.interpolate(chances[present][None], target.shape, mode="bilinear")[0]
    depths = depths[present]
    # Summed, so that no gap opens where two neighbours share a pixel and neither has half of it.
    rows, columns = torch.where((chances[depths == 0].sum(0) > threshold) | (chances.amax(0) > threshold))
    inside = chances[:, rows, columns].T
    winners = present[(inside + depths * (inside > threshold)).argmax(1)] + 1
    target[rows.cpu().numpy(), columns.cpu().numpy()] = winners.cpu().numpy()
    for row, place in enumerate(present.tolist()):
        if place in layers:
            layers[place][...] = (chances[row] > threshold).cpu().numpy()
