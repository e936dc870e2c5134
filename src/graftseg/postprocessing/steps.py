"""From one network's probabilities to its labels. `postprocess` lists the steps.

To add a step, write it as a function on arrays and call it there. Its settings go in the plan's `Postprocessing`,
and its description for ONNX users in `sharing/onnx/steps.py`. A step across experts goes in `Predictor.predict`.
"""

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
"""Each slice's index, and its probabilities (heads, h, w). They come one by one, so large scans need little memory."""


@dataclass(frozen=True)
class Grid:
    """The grid of the labels: its `shape` (Z, Y, X), and the `axis` of its slices. A 2D image has no `spacing_mm`."""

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
        remove_small_components(segmentation.indices, confidence, heads, parents, settings)
    spacing = prior_spacing(grid.shape, grid.spacing_mm)
    for head in heads:
        if box := segmentation.box(head.name, parents):
            mask = segmentation.mask(head.name, parents, box)
            measurement = Measurement.of(mask, box, confidence, spacing, head.prior, settings.plausibility)
            segmentation.measurements[head.name] = measurement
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
        crops = resample_probabilities(probabilities, labels[at].shape, settings.negligible_probability)
        thresholding.label_slice(crops, labels[at], confidence[at])
        for crop in crops:
            if (name := names[crop.head]) in layers:
                layers[name][at][crop.box] = crop.probabilities > settings.threshold
            if kept:
                kept[name].add(grid.axis, index, crop)
    return Segmentation(names, labels, layers, kept), confidence
