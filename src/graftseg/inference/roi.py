"""Where in a scan it is worth drawing, from a first look at a few of its slices."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from graftseg.config.plan import Locating
from graftseg.labels.boxes import Box, box_around, boxes
from graftseg.labels.hierarchy import places_within
from graftseg.labels.maps import LabelMap
from graftseg.networks.segmenter import STRIDE
from graftseg.store.records import Structure

Windows = dict[int, Box]
"""A run of slices by index, each with the rows and columns to look at."""

_MARGIN_PX = 16


def windows_from(
    rough: LabelMap,
    sparse: range,
    locating: Locating,
    structures: Sequence[Structure],
    parents: Mapping[str, str],
) -> Windows | None:
    """From the maps of the slices at `sparse`, which stops where the scan does. None: look everywhere."""
    names = [structure.name for structure in structures]
    frame = [np.add(places_within(name, names, parents), 1) for name in locating.frame or names]
    cleaned = np.flatnonzero([structure.single_piece for structure in structures]) + 1  # the others may be strays
    *found, box = boxes(rough, [*frame, np.concatenate([*frame, cleaned])])
    if not (all(found) and box):
        return None  # an organ that was not found could lie anywhere

    def widened(part: Box) -> Box:
        return tuple(_widened(span, locating.window_px, side) for span, side in zip(part, rough.shape[1:], strict=True))

    if not locating.follows:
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
