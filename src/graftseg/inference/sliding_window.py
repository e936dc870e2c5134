"""Running a network along a scan. Only a few slices' chances exist at any time."""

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
from graftseg.inference.tiling import Network, Windows, spans
from graftseg.labels.boxes import Box
from graftseg.networks.segmenter import SHARED_SLICES, Segmenter
from graftseg.runtime.devices import Compute
from graftseg.transforms.preprocessing import Slicing

Plane = tuple[int, Tensor]
"""A slice's index, and each structure's chances in it (structures, h, w)."""

_BATCH_PX = {"cpu": 2**18, "cuda": 2**22}
_SLAB_MARGIN = 1 / 8  # of a slab's depth, left out at each cut end
_TRUNCATED = 2.0  # standard deviations


@dataclass(frozen=True)
class SlidingWindow:
    """`slices` are the normalised scan (count, channels, H, W). Logits are averaged over `transforms`."""

    network: Network
    plan: Plan
    slicing: Slicing
    slices: Tensor
    compute: Compute
    transforms: Sequence[TtaTransform] = (TtaTransform(),)

    def whole(self, indices: range) -> Windows:
        return dict.fromkeys(indices, tuple(slice(0, side) for side in self.slices.shape[2:]))

    def every_slice(self, windows: Windows, may_share: bool = False) -> Iterator[Plane]:
        """Each slice of the run in turn, smoothed as the view asks. Close ones `may_share` the backbone's work."""
        inference, gap_mm, run = self.plan.inference, self.slicing.gap_mm, range(min(windows), max(windows) + 1)
        if self.plan.preprocessing.slab:
            planes, pitch_mm = self._slabs(windows[0]), max(inference.step_mm, gap_mm)
        else:
            step = max(int(inference.step_mm / gap_mm), 1)
            drawn, pitch_mm = {index: windows[index] for index in (*run[::step], run[-1])}, step * gap_mm
            planes = self.single(drawn, may_share and pitch_mm <= inference.sharing_mm)
        return interpolated(smoothed(planes, inference.smoothing_mm / pitch_mm), run)

    def single(self, windows: Windows, is_shared: bool = False) -> Iterator[Plane]:
        """These slices, each as the network gives it, and empty outside its window."""
        height, width = self.slices.shape[2:]
        for (rows, columns), group in itertools.groupby(windows, windows.__getitem__):
            indices, border = list(group), (columns.start, width - columns.stop, rows.start, height - rows.stop)
            area = (rows.stop - rows.start) * (columns.stop - columns.start)
            network, step = self.network, max(1, _BATCH_PX[self.compute.device.type] // area)
            if is_shared and isinstance(network, Segmenter):
                network, step = network.forward_shared, SHARED_SLICES
            for start in range(0, len(indices), step):
                batch = indices[start : start + step]
                for index, probabilities in zip(
                    batch, self._probabilities(network, batch, (rows, columns)), strict=True
                ):
                    yield index, F.pad(probabilities, border) if any(border) else probabilities

    def _slabs(self, window: Box) -> Iterator[Plane]:
        preprocessing, slicing = self.plan.preprocessing, self.slicing
        depth = max(int(len(preprocessing.context_mm) * self.plan.inference.step_mm / slicing.gap_mm), 1)
        for seen, kept in spans(slicing.count, depth, int(depth * _SLAB_MARGIN)):
            centre = (seen.start + seen.stop) // 2
            (probabilities,) = self._probabilities(self.network, [centre], window)
            places = centre + torch.tensor(preprocessing.context_mm) / slicing.gap_mm
            # A thick slice is shown several times over. It takes the plane that lies nearest to it.
            for index in sorted({*slicing.neighbours(centre, preprocessing)} & {*range(slicing.count)[seen][kept]}):
                yield index, probabilities[:, (places - index).abs().argmin()]

    def _probabilities(self, network: Network, indices: list[int], window: Box) -> Tensor:
        shown = torch.tensor([self.slicing.neighbours(index, self.plan.preprocessing) for index in indices])
        planes = self.slices[..., window[0], window[1]][shown].transpose(1, 2).flatten(1, 2).to(self.compute.device)
        with self.compute.autocast():
            total = functools.reduce(
                Tensor.add_, (look.logits(network, planes, window, self.slices.shape[2:]) for look in self.transforms)
            )
        return total.div_(len(self.transforms)).sigmoid_()


def smoothed(planes: Iterable[Plane], sigma: float) -> Iterator[Plane]:
    """Each plane averaged with its neighbours by a Gaussian; `sigma` counts planes."""
    reach = int(_TRUNCATED * sigma)
    if not reach:
        yield from planes
        return
    weights = [math.exp(-0.5 * (offset / sigma) ** 2) for offset in range(-reach, reach + 1)]
    recent: deque[Plane | None] = deque([None] * reach, len(weights))
    for plane in itertools.chain(planes, [None] * reach):
        recent.append(plane)
        if len(recent) == len(weights) and (middle := recent[reach]):
            near = [(weight, each[1]) for weight, each in zip(weights, recent, strict=True) if each]
            mean, total = torch.zeros_like(middle[1]), sum(weight for weight, _ in near)
            for weight, probabilities in near:
                mean.add_(probabilities, alpha=weight / total)
            yield middle[0], mean


def interpolated(planes: Iterable[Plane], indices: range) -> Iterator[Plane]:
    """A plane for each of `indices`, from some of them in rising order. Those beyond the ends repeat them."""
    last: Plane | None = None
    for index, probabilities in planes:
        for between in range(last[0] + 1 if last else indices.start, index):
            yield (
                between,
                last[1].lerp(probabilities, (between - last[0]) / (index - last[0])) if last else probabilities,
            )
        yield (last := (index, probabilities))
    if last:
        yield from ((index, last[1]) for index in range(last[0] + 1, indices.stop))
