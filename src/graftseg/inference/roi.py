"""Where in a scan it is worth drawing, from a first look at a few of its slices."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from graftseg.config.prediction import RegionOfInterest
from graftseg.inference.sliding_window import SlidingWindow
from graftseg.inference.test_time_augmentation import TtaTransform
from graftseg.inference.tiling import Windows
from graftseg.labels.boxes import Box, box_around, boxes
from graftseg.labels.hierarchy import values_within
from graftseg.labels.maps import LabelMap
from graftseg.networks.contract import STRIDE
from graftseg.postprocessing.cleanup import remove_small_components
from graftseg.postprocessing.steps import Grid, threshold
from graftseg.store.records import Structure

_MARGIN_PX = 16


def find_roi(window: SlidingWindow, heads: Sequence[Structure], parents: Mapping[str, str]) -> Windows | None:
    """Find the region to segment, from a coarse pass over a few slices. None means the whole scan.

    If the plan names a normalising organ, its median is subtracted from the window's slices, in place.
    """
    inference, count = window.plan.inference, window.slicing.count
    roi = inference.roi
    if roi is None or not (roi.frame or all(head.single_component for head in heads)):
        return None
    step = min(max(round(roi.gap_mm / window.slicing.gap_mm), 1), count)
    sparse = range(step // 2, count, step)
    planes = replace(window, transforms=[TtaTransform(zoom=roi.zoom)]).single(window.whole(sparse))
    slices, grid = enumerate(plane.cpu().numpy() for _, plane in planes), Grid((len(sparse), *window.slices.shape[2:]))
    coarse, confidence = threshold(slices, grid, heads, parents, window.plan.postprocessing)
    remove_small_components(coarse.indices, confidence, heads, parents)
    if inference.normalising_organ and (organ := coarse.mask(inference.normalising_organ, parents)).any():
        values = window.slices[list(sparse)].movedim(1, -1)[torch.from_numpy(organ)]
        window.slices.sub_(values.median(0).values[:, None, None])
    return windows_from(coarse.indices, sparse, roi, heads, parents)


def windows_from(
    rough: LabelMap,
    sparse: range,
    roi: RegionOfInterest,
    structures: Sequence[Structure],
    parents: Mapping[str, str],
) -> Windows | None:
    """From the maps of the slices at `sparse`, which stops where the scan does. None: look everywhere."""
    names = [structure.name for structure in structures]
    frame = [values_within(name, names, parents) for name in roi.frame or names]
    cleaned = np.flatnonzero([structure.single_component for structure in structures]) + 1  # the others may be strays
    *found, box = boxes(rough, [*frame, np.concatenate([*frame, cleaned])])
    if not (all(found) and box):
        return None  # an organ that was not found could lie anywhere

    def widened(part: Box) -> Box:
        return tuple(_widened(span, roi.window_px, side) for span, side in zip(part, rough.shape[1:], strict=True))

    if not roi.follows:
        return dict.fromkeys(range(sparse.stop), widened(box[1:]))
    first, last, step = box[0].start, box[0].stop - 1, sparse.step
    around = {}
    for place in range(first, last + 1):
        near = box_around(rough[max(place - 1, 0) : place + 2] > 0)
        around[place] = widened((near or box)[1:])
    # The run goes on to the next slices that were seen to be empty, and as far again.
    run = range(max(sparse[first] - 2 * step + 1, 0), min(sparse[last] + 2 * step, sparse.stop))
    return {index: around[min(max(index // step, first), last)] for index in run}


def _widened(span: slice, least_px: int, limit: int) -> slice:
    """By a margin, and to whole tokens."""
    side = min(math.ceil(max(span.stop - span.start + 2 * _MARGIN_PX, least_px) / STRIDE) * STRIDE, limit)
    first = min(max((span.start + span.stop - side) // 2, 0), limit - side)
    return slice(first, first + side)
