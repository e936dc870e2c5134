"""Finding the region of interest, from a coarse pass over a few slices."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from graftseg.config.prediction import RegionOfInterest
from graftseg.inference.sliding_window import Regions, SlidingWindow
from graftseg.inference.test_time_augmentation import TtaTransform
from graftseg.labels.boxes import Box, box_around, boxes
from graftseg.labels.hierarchy import values_within
from graftseg.labels.maps import LabelMap
from graftseg.networks.contract import STRIDE
from graftseg.postprocessing.cleanup import remove_small_components
from graftseg.postprocessing.steps import Grid, threshold
from graftseg.store.records import Structure


def find_roi_and_normalise(
    window: SlidingWindow, heads: Sequence[Structure], parents: Mapping[str, str]
) -> Regions | None:
    """Find the region to segment, from a coarse pass over a few slices. None means the whole scan.

    If the plan names a normalising organ, its median is subtracted from the window's slices, in place.
    """
    inference, postprocessing, count = window.plan.inference, window.plan.postprocessing, window.slicing.count
    roi = inference.roi
    if roi is None or not (roi.frame or all(head.single_component for head in heads)):
        return None
    step = min(max(round(roi.gap_mm / window.slicing.gap_mm), 1), count)
    sparse = range(step // 2, count, step)
    planes = replace(window, transforms=[TtaTransform(zoom=roi.zoom)]).predict_slices(window.whole(sparse))
    slices, grid = enumerate(plane.cpu().numpy() for _, plane in planes), Grid((len(sparse), *window.slices.shape[2:]))
    coarse, confidence = threshold(slices, grid, heads, parents, postprocessing)
    remove_small_components(coarse.indices, confidence, heads, parents, postprocessing)
    if inference.normalising_organ and (organ := coarse.mask(inference.normalising_organ, parents)).any():
        values = window.slices[list(sparse)].movedim(1, -1)[torch.from_numpy(organ)]
        window.slices.sub_(values.median(0).values[:, None, None])
    return _regions(coarse.indices, sparse, roi, heads, parents)


def _regions(
    coarse: LabelMap, sparse: range, roi: RegionOfInterest, heads: Sequence[Structure], parents: Mapping[str, str]
) -> Regions | None:
    """Derive the regions from the `coarse` labels of the slices at `sparse`, a range that stops where the scan does."""
    names = [head.name for head in heads]
    landmarks = [values_within(name, names, parents) for name in roi.frame or names]
    # Only structures with a single component were cleaned up. The others may be false positives.
    cleaned = np.flatnonzero([head.single_component for head in heads]) + 1
    *found, box = boxes(coarse, [*landmarks, np.concatenate([*landmarks, cleaned])])
    if not (all(found) and box):
        return None  # an organ that was not found could lie anywhere

    def widened(part: Box) -> Box:
        return tuple(_widened(span, roi, side) for span, side in zip(part, coarse.shape[1:], strict=True))

    if not roi.follows:
        return dict.fromkeys(range(sparse.stop), widened(box[1:]))
    first, last, step = box[0].start, box[0].stop - 1, sparse.step
    around = {}
    for row in range(first, last + 1):
        near = box_around(coarse[max(row - 1, 0) : row + 2] > 0)
        around[row] = widened((near or box)[1:])
    # The region extends to the next coarse slices, which were empty, and as far again.
    indices = range(max(sparse[first] - 2 * step + 1, 0), min(sparse[last] + 2 * step, sparse.stop))
    return {index: around[min(max(index // step, first), last)] for index in indices}


def _widened(span: slice, roi: RegionOfInterest, limit: int) -> slice:
    """Widen a span by the margin, and round it up to whole tokens within `limit`."""
    side = min(math.ceil(max(span.stop - span.start + 2 * roi.margin_px, roi.window_px) / STRIDE) * STRIDE, limit)
    first = min(max((span.start + span.stop - side) // 2, 0), limit - side)
    return slice(first, first + side)
