"""From one network's probabilities to its labels. `postprocess` lists the steps: add a new one there."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from graftseg.config.prediction import Postprocessing
from graftseg.labels.sizes import prior_spacing
from graftseg.postprocessing.cleanup import remove_organs_outside_scan, remove_small_components
from graftseg.postprocessing.plausibility import Measurement
from graftseg.postprocessing.probabilities import ProbabilityMap, resample_probabilities
from graftseg.postprocessing.segmentation import Segmentation
from graftseg.postprocessing.thresholding import Thresholding
from graftseg.store.records import Structure

Slices = Iterable[tuple[int, NDArray[np.float32]]]
"""Each slice's index, and its probabilities (heads, h, w). They come one at a time, so large scans need little memory."""


@dataclass(frozen=True)
class Grid:
    """Where labels go: on `shape` (Z, Y, X), in slices across `axis`. A 2D image has no `spacing_mm`."""

    shape: tuple[int, ...]
    axis: int = 0
    spacing_mm: Sequence[float] | None = None


def postprocess(
    slices: Slices,
    grid: Grid,
    heads: Sequence[Structure],
    parents: Mapping[str, str],
    settings: Postprocessing,
    keeps_probabilities: bool = False,
    is_whole_scan: bool = True,
) -> Segmentation:
    """Threshold the probabilities, remove false positives, and measure what is left."""
    segmentation, confidence = threshold(slices, grid, heads, parents, settings, keeps_probabilities)
    if settings.cleanup:
        remove_small_components(segmentation.indices, confidence, heads, parents)
    spacing = prior_spacing(grid.shape, grid.spacing_mm)
    for head in heads:
        if box := segmentation.box(head.name, parents):
            mask = segmentation.mask(head.name, parents, box)
            segmentation.measurements[head.name] = Measurement.of(mask, box, confidence, spacing, head.prior)
    if settings.cleanup and is_whole_scan and 1 not in grid.shape:
        segmentation = remove_organs_outside_scan(segmentation, heads, parents)
    return segmentation


def threshold(
    slices: Slices,
    grid: Grid,
    heads: Sequence[Structure],
    parents: Mapping[str, str],
    settings: Postprocessing,
    keeps_probabilities: bool = False,
) -> tuple[Segmentation, NDArray[np.uint8]]:
    """Resample each slice to the grid and label it. Also return each labelled voxel's probability, as a byte."""
    names, thresholding = [head.name for head in heads], Thresholding.of(heads, parents, settings.threshold)
    labels, confidence = np.zeros(grid.shape, np.min_scalar_type(len(heads))), np.zeros(grid.shape, np.uint8)
    layers = {head.name: np.zeros(grid.shape, bool) for head in heads if head.overlaps}
    kept = {name: ProbabilityMap(grid.shape) for name in names if keeps_probabilities}
    for index, probabilities in slices:
        at = (slice(None),) * grid.axis + (index,)
        patches = resample_probabilities(probabilities, labels[at].shape)
        thresholding.label_slice(patches, labels[at], confidence[at])
        for patch in patches:
            if (name := names[patch.place]) in layers:
                layers[name][at][patch.box] = patch.probabilities > settings.threshold
            if kept:
                kept[name].add(grid.axis, index, patch)
    return Segmentation(names, labels, layers, kept), confidence
