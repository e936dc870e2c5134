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

from graftseg.config.plan import View
from graftseg.inference.roi import Windows
from graftseg.inference.test_time_augmentation import Look, usual_looks
from graftseg.inference.tiling import Network, spans
from graftseg.labels.boxes import Box
from graftseg.networks.segmenter import IN_A_ROW, Segmenter
from graftseg.runtime.devices import Compute
from graftseg.transforms.preprocessing import Slicing

Plane = tuple[int, Tensor]
"""A slice's index, and each structure's chances in it (structures, h, w)."""

_BATCH_PX = {"cpu": 2**18, "cuda": 2**22}
_SLAB_MARGIN = 1 / 8  # of a slab's depth, left out at each cut end
_TRUNCATED = 2.0  # standard deviations


@dataclass(frozen=True)
class Sweep:
    """`slices` are the normalised scan (count, channels, H, W). With no `looks`, the view's are taken."""

    network: Network
    view: View
    slicing: Slicing
    slices: Tensor
    compute: Compute
    looks: Sequence[Look] = ()

    def whole(self, indices: range) -> Windows:
        return dict.fromkeys(indices, tuple(slice(0, side) for side in self.slices.shape[2:]))

    def every_slice(self, windows: Windows, may_share: bool = False) -> Iterator[Plane]:
        """Each slice of the run in turn, smoothed as the view asks. Close ones `may_share` the backbone's work."""
        view, gap_mm, run = self.view, self.slicing.gap_mm, range(min(windows), max(windows) + 1)
        if view.slab:
            planes, pitch_mm = self._slabs(windows[0]), max(view.step_mm, gap_mm)
        else:
            step = max(int(view.step_mm / gap_mm), 1)
            drawn, pitch_mm = {index: windows[index] for index in (*run[::step], run[-1])}, step * gap_mm
            planes = self.single(drawn, may_share and pitch_mm <= view.sharing_mm)
        return interpolated(smoothed(planes, view.smoothing_mm / pitch_mm), run)

    def single(self, windows: Windows, is_shared: bool = False) -> Iterator[Plane]:
        """These slices, each as the network gives it, and empty outside its window."""
        height, width = self.slices.shape[2:]
        for (rows, columns), group in itertools.groupby(windows, windows.__getitem__):
            indices, border = list(group), (columns.start, width - columns.stop, rows.start, height - rows.stop)
            area = (rows.stop - rows.start) * (columns.stop - columns.start)
            network, step = self.network, max(1, _BATCH_PX[self.compute.device.type] // area)
            if is_shared and isinstance(network, Segmenter):
                network, step = network.in_a_row, IN_A_ROW
            for start in range(0, len(indices), step):
                batch = indices[start : start + step]
                for index, chances in zip(batch, self._chances(network, batch, (rows, columns)), strict=True):
                    yield index, F.pad(chances, border) if any(border) else chances

    def _slabs(self, window: Box) -> Iterator[Plane]:
        view, slicing = self.view, self.slicing
        depth = max(int(len(view.context_mm) * view.step_mm / slicing.gap_mm), 1)
        for seen, kept in spans(slicing.count, depth, int(depth * _SLAB_MARGIN)):
            centre = (seen.start + seen.stop) // 2
            (chances,) = self._chances(self.network, [centre], window)
            places = centre + torch.tensor(view.context_mm) / slicing.gap_mm
            # A thick slice is shown several times over. It takes the plane that lies nearest to it.
            for index in sorted({*slicing.neighbours(centre, view)} & {*range(slicing.count)[seen][kept]}):
                yield index, chances[:, (places - index).abs().argmin()]

    def _chances(self, network: Network, indices: list[int], window: Box) -> Tensor:
        shown = torch.tensor([self.slicing.neighbours(index, self.view) for index in indices])
        planes = self.slices[..., window[0], window[1]][shown].transpose(1, 2).flatten(1, 2).to(self.compute.device)
        looks = self.looks or usual_looks(self.view)
        with self.compute.autocast():
            total = functools.reduce(
                Tensor.add_, (look.logits(network, planes, window, self.slices.shape[2:]) for look in looks)
            )
        return total.div_(len(looks)).sigmoid_()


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
            for weight, chances in near:
                mean.add_(chances, alpha=weight / total)
            yield middle[0], mean


def interpolated(planes: Iterable[Plane], indices: range) -> Iterator[Plane]:
    """A plane for each of `indices`, from some of them in rising order. Those beyond the ends repeat them."""
    last: Plane | None = None
    for index, chances in planes:
        for between in range(last[0] + 1 if last else indices.start, index):
            yield between, last[1].lerp(chances, (between - last[0]) / (index - last[0])) if last else chances
        yield (last := (index, chances))
    if last:
        yield from ((index, last[1]) for index in range(last[0] + 1, indices.stop))
