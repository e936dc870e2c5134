"""One network's drawing of one scan: find where to look, sweep it, and label it on the scan's own grid."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from graftseg.devices import Compute
from graftseg.inference.cleanup import drop_strays
from graftseg.inference.drawing import Drawing, LabelMap
from graftseg.inference.locating import windows_from
from graftseg.inference.ranking import Ranking
from graftseg.inference.slicing import Slicing, normalised
from graftseg.inference.sweeping import Sweep
from graftseg.inference.tiling import Network
from graftseg.networks.segmenter import STRIDE
from graftseg.scans import Scan
from graftseg.store.plan import View
from graftseg.store.records import Structure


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
    ranking = Ranking.of(structures, parents, view.threshold, compute.device)
    slicing = Slicing.of(scan, view)
    # A slice is stretched a little, to a whole number of tokens.
    height, width = (max(1, round(side / STRIDE)) * STRIDE for side in slicing.extent_px)
    sweep = Sweep(network, view, slicing, normalised(scan, view, slicing.axis, (height, width)), compute)
    windows = sweep.whole(range(slicing.count))
    if view.locating and (view.locating.frame or all(structure.single_piece for structure in structures)):
        sparse, rough = _first_look(sweep, view.locating.gap_mm, ranking)
        drop_strays(rough, structures, parents)
        windows = windows_from(rough, sparse, view.locating, structures, parents) or windows
        if view.levelled_by and (organ := Drawing(names, rough).mask(view.levelled_by, parents)).any():
            values = sweep.slices[list(sparse)].movedim(1, -1)[torch.from_numpy(organ)]
            sweep.slices.sub_(values.median(0).values[:, None, None])

    labels: LabelMap = np.zeros(scan.geometry.shape, np.min_scalar_type(len(structures)))
    layers = {place: np.zeros(labels.shape, bool) for place, each in enumerate(structures) if each.overlaps}
    for index, chances in sweep.every_slice(windows):
        at = (slice(None),) * slicing.axis + (index,)
        ranking.draw(chances, labels[at], {place: mask[at] for place, mask in layers.items()})
    drop_strays(labels, structures, parents)
    return Drawing(names, labels, {names[place]: mask for place, mask in layers.items()})


def _first_look(sweep: Sweep, gap_mm: float, ranking: Ranking) -> tuple[range, LabelMap]:
    """Slices this far apart, and their maps at the network's size."""
    count = sweep.slicing.count
    step = min(max(round(gap_mm / sweep.slicing.gap_mm), 1), count)
    sparse = range(step // 2, count, step)
    rough = np.zeros((len(sparse), *sweep.slices.shape[2:]), np.min_scalar_type(len(ranking.ranks)))
    for target, (_, chances) in zip(rough, sweep.single(sweep.whole(sparse)), strict=True):
        ranking.draw(chances, target, {})
    return sparse, rough
