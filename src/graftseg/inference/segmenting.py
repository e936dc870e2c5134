"""One network's drawing of one scan: find where to look, sweep it, and label it on the scan's own grid."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from graftseg.config.plan import Locating, View
from graftseg.inference.roi import windows_from
from graftseg.inference.sliding_window import Sweep
from graftseg.inference.test_time_augmentation import Look, best_looks
from graftseg.inference.tiling import Network
from graftseg.labels.maps import LabelMap
from graftseg.networks.segmenter import whole_tokens
from graftseg.postprocessing.cleanup import drop_strays, known_single
from graftseg.postprocessing.plausibility import Finding, outside_scan, prior_spacing
from graftseg.postprocessing.probabilities import Chances, patches
from graftseg.postprocessing.segmentation import Drawing
from graftseg.postprocessing.thresholding import Ranking
from graftseg.runtime.devices import Compute
from graftseg.scans import Scan
from graftseg.store.records import Structure, organ_priors
from graftseg.transforms.padding import content_box, cropped
from graftseg.transforms.preprocessing import Slicing, normalised


@dataclass(frozen=True)
class Care:
    """What is asked for beyond the usual mask: the best one, and the chances behind it.

    A rough one is of a few slices that lie far apart, so nothing is located first and nothing is removed.
    """

    is_best: bool = False
    keeps_chances: bool = False
    may_mirror: bool = False
    is_rough: bool = False


USUAL = Care()


@torch.no_grad()
def segment(
    scan: Scan,
    network: Network,
    view: View,
    structures: Sequence[Structure],
    parents: Mapping[str, str],
    compute: Compute,
    care: Care = USUAL,
) -> Drawing:
    """`structures` are the network's heads."""
    names, shape = [structure.name for structure in structures], scan.geometry.shape
    if box := content_box(scan, view.content_share):
        margins = [(side.start, length - side.stop) for side, length in zip(box, shape, strict=True)]
        inner = segment(cropped(scan, box), network, view, structures, parents, compute, care)
        return inner.moved(lambda values: np.pad(values, margins))
    ranking, slicing = Ranking.of(structures, parents, view.threshold), Slicing.of(scan, view)
    height, width = map(whole_tokens, slicing.extent_px)
    sweep = Sweep(network, view, slicing, normalised(scan, view, slicing.axis, (height, width)), compute)
    windows = sweep.whole(range(slicing.count))
    is_located = view.locating and (view.locating.frame or all(structure.single_piece for structure in structures))
    if view.locating and is_located and not care.is_rough:
        sparse, rough = _first_look(sweep, view.locating, ranking, structures, parents)
        windows = windows_from(rough, sparse, view.locating, structures, parents) or windows
        if view.levelled_by and (organ := Drawing(names, rough).mask(view.levelled_by, parents)).any():
            values = sweep.slices[list(sparse)].movedim(1, -1)[torch.from_numpy(organ)]
            sweep.slices.sub_(values.median(0).values[:, None, None])

    sweep = replace(sweep, looks=best_looks(view, care.may_mirror)) if care.is_best else sweep
    labels: LabelMap = np.zeros(shape, np.min_scalar_type(len(structures)))
    confidence = np.zeros(shape, np.uint8)
    layers = {structure.name: np.zeros(shape, bool) for structure in structures if structure.overlaps}
    chances = {name: Chances(shape) for name in names if care.keeps_chances}
    for index, plane in sweep.every_slice(windows, may_share=not care.is_best):
        found, at = patches(plane, slicing.native_px), (slice(None),) * slicing.axis + (index,)
        ranking.draw(found, labels[at], confidence[at])
        for patch in found:
            if (name := names[patch.place]) in layers:
                layers[name][at][patch.box] = patch.chances > view.threshold
            if chances:
                chances[name].add(slicing.axis, index, patch)
    drop_strays(labels, confidence, structures, parents)
    spacing = prior_spacing(shape, None if scan.is_picture else scan.geometry.spacing_mm)
    drawing = Drawing(names, labels, layers, chances)
    for each in structures:
        if box := drawing.box(each.name, parents):
            mask = drawing.mask(each.name, parents, box)
            drawing.findings[each.name] = Finding.of(mask, box, confidence, spacing, each.prior)
    return drawing if care.is_rough or 1 in shape else _without_organs_outside(drawing, structures, parents)


def _without_organs_outside(drawing: Drawing, structures: Sequence[Structure], parents: Mapping[str, str]) -> Drawing:
    """Erase the organs that lie outside the scan. What could be a lesion stays, if the network is sure of it."""
    for organ in outside_scan(drawing.findings, organ_priors(structures, parents)):
        if not drawing.findings[organ].is_confident or organ in known_single(structures, parents):
            drawing = drawing.without(organ, parents)
    return drawing


def _first_look(
    sweep: Sweep, locating: Locating, ranking: Ranking, structures: Sequence[Structure], parents: Mapping[str, str]
) -> tuple[range, LabelMap]:
    """A few slices, and their maps at the network's size."""
    count, sweep = sweep.slicing.count, replace(sweep, looks=[Look(zoom=locating.zoom)])
    step = min(max(round(locating.gap_mm / sweep.slicing.gap_mm), 1), count)
    sparse = range(step // 2, count, step)
    rough = np.zeros((len(sparse), *sweep.slices.shape[2:]), np.min_scalar_type(len(ranking.ranks)))
    confidence = np.zeros(rough.shape, np.uint8)
    for index, (_, plane) in enumerate(sweep.single(sweep.whole(sparse))):
        ranking.draw(patches(plane, rough.shape[1:]), rough[index], confidence[index])
    drop_strays(rough, confidence, structures, parents)
    return sparse, rough
