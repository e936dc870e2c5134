"""Sliding-window inference. Only a few slices' probabilities exist at any time.

The window slides in two ways:

- Along the scan, in this file. `SlidingWindow.every_slice` takes batches of slices or, for a 3D network, overlapping
  slabs. It then smooths and interpolates the probabilities across slices.
- Within a slice, in `tiling.py`. `tiled_logits` cuts a large slice into overlapping tiles.

Overlaps are cropped, not blended with Gaussian weights.

Between the two, `test_time_augmentation.py` mirrors, zooms and shifts each batch. `roi.py` limits where both slide.
"""

import functools
import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from graftseg.config.plan import Plan
from graftseg.inference.test_time_augmentation import TtaTransform
from graftseg.inference.tiling import Network, spans
from graftseg.labels.boxes import Box
from graftseg.networks.segmenter import SHARED_SLICES, Segmenter
from graftseg.runtime.devices import Compute
from graftseg.transforms.preprocessing import Slicing

Plane = tuple[int, Tensor]
"""A slice's index, and the probabilities in it (heads, h, w)."""

Regions = dict[int, Box]
"""The slices to segment, by index, each with its rows and columns."""

_BATCH_PX = {"cpu": 2**18, "cuda": 2**22}
_GAUSSIAN_RADIUS = 2.0  # standard deviations


@dataclass(frozen=True)
class SlidingWindow:
    """Runs a network over `slices`, the normalised scan (count, channels, H, W), and averages over `transforms`."""

    network: Network
    plan: Plan
    slicing: Slicing
    slices: Tensor
    compute: Compute
    transforms: Sequence[TtaTransform] = (TtaTransform(),)

    def whole(self, indices: range) -> Regions:
        """Return regions that cover the whole of these slices."""
        return dict.fromkeys(indices, tuple(slice(0, side) for side in self.slices.shape[2:]))

    def every_slice(self, regions: Regions, may_skip_slices: bool = False) -> Iterator[Plane]:
        """Yield the probabilities of each slice from the first region to the last, smoothed as the plan says.

        With `may_skip_slices`, the backbone runs on only every second slice, where slices lie close enough.
        """
        inference, gap_mm, indices = self.plan.inference, self.slicing.gap_mm, range(min(regions), max(regions) + 1)
        if self.plan.preprocessing.slab:
            planes, pitch_mm = self._slabs(regions[0]), max(inference.step_mm, gap_mm)
        else:
            step = max(int(inference.step_mm / gap_mm), 1)
            sampled, pitch_mm = {index: regions[index] for index in (*indices[::step], indices[-1])}, step * gap_mm
            planes = self.predict_slices(sampled, may_skip_slices and pitch_mm <= inference.sharing_mm)
        return interpolated(smoothed(planes, inference.smoothing_mm / pitch_mm), indices)

    def predict_slices(self, regions: Regions, skips_slices: bool = False) -> Iterator[Plane]:
        """Yield the network's probabilities for exactly these slices. They are 0 outside each slice's region."""
        height, width = self.slices.shape[2:]
        for (rows, columns), group in itertools.groupby(regions, regions.__getitem__):
            indices, border = list(group), (columns.start, width - columns.stop, rows.start, height - rows.stop)
            area = (rows.stop - rows.start) * (columns.stop - columns.start)
            network, step = self.network, max(1, _BATCH_PX[self.compute.device.type] // area)
            if skips_slices and isinstance(network, Segmenter):
                network, step = network.forward_shared, SHARED_SLICES
            for start in range(0, len(indices), step):
                batch = indices[start : start + step]
                predicted = self._probabilities(network, batch, (rows, columns))
                for index, probabilities in zip(batch, predicted, strict=True):
                    yield index, F.pad(probabilities, border) if any(border) else probabilities

    def _slabs(self, region: Box) -> Iterator[Plane]:
        """Slide a 3D network along the scan, and yield the slices that lie away from each slab's cut ends."""
        preprocessing, slicing = self.plan.preprocessing, self.slicing
        depth = max(int(len(preprocessing.context_mm) * self.plan.inference.step_mm / slicing.gap_mm), 1)
        for seen, kept in spans(slicing.count, depth, int(depth * self.plan.inference.slab_overlap)):
            centre = (seen.start + seen.stop) // 2
            (probabilities,) = self._probabilities(self.network, [centre], region)
            positions = centre + torch.tensor(preprocessing.context_mm) / slicing.gap_mm
            # A thick slice is in the slab several times. It takes the plane that lies nearest to it.
            for index in sorted({*slicing.neighbours(centre, preprocessing)} & {*range(slicing.count)[seen][kept]}):
                yield index, probabilities[:, (positions - index).abs().argmin()]

    def _probabilities(self, network: Network, indices: list[int], region: Box) -> Tensor:
        context = torch.tensor([self.slicing.neighbours(index, self.plan.preprocessing) for index in indices])
        planes = self.slices[..., region[0], region[1]][context].transpose(1, 2).flatten(1, 2).to(self.compute.device)
        with self.compute.autocast():
            total = functools.reduce(
                Tensor.add_, (each.logits(network, planes, region, self.slices.shape[2:]) for each in self.transforms)
            )
        return total.div_(len(self.transforms)).sigmoid_()


def smoothed(planes: Iterable[Plane], sigma: float) -> Iterator[Plane]:
    """Average each plane with its neighbours, by a Gaussian whose `sigma` counts planes."""
    radius = int(_GAUSSIAN_RADIUS * sigma)
    if not radius:
        yield from planes
        return
    weights = [math.exp(-0.5 * (offset / sigma) ** 2) for offset in range(-radius, radius + 1)]
    recent: deque[Plane | None] = deque([None] * radius, len(weights))
    for plane in itertools.chain(planes, [None] * radius):
        recent.append(plane)
        if len(recent) == len(weights) and (middle := recent[radius]):
            near = [(weight, each[1]) for weight, each in zip(weights, recent, strict=True) if each]
            mean, total = torch.zeros_like(middle[1]), sum(weight for weight, _ in near)
            for weight, probabilities in near:
                mean.add_(probabilities, alpha=weight / total)
            yield middle[0], mean


def interpolated(planes: Iterable[Plane], indices: range) -> Iterator[Plane]:
    """Yield a plane for each of `indices`, by linear interpolation between `planes`, which are in rising order.

    The first and the last plane are repeated beyond the ends.
    """
    last: Plane | None = None
    for index, plane in planes:
        for between in range(last[0] + 1 if last else indices.start, index):
            yield between, last[1].lerp(plane, (between - last[0]) / (index - last[0])) if last else plane
        yield (last := (index, plane))
    if last:
        yield from ((index, last[1]) for index in range(last[0] + 1, indices.stop))
