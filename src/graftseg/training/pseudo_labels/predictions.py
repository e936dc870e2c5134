"""What a network makes of one cached scan, before any of it is believed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from graftseg.config.plan import Plan
from graftseg.config.prediction import Inference
from graftseg.inference.sliding_window import SlidingWindow
from graftseg.inference.tiling import Network
from graftseg.labels.hierarchy import depths, indices_within
from graftseg.labels.maps import Mask
from graftseg.labels.sizes import prior_spacing
from graftseg.networks.contract import STRIDE
from graftseg.runtime.devices import Compute
from graftseg.store.records import Structure
from graftseg.transforms.slice_cache import Entry

_STEP_PX = 3.0  # between drawn slices
_TORN = 0.3  # either way from one half


@dataclass(frozen=True)
class RawPrediction:
    """Maps are (slices, height, width), on the entry's grid, and name a structure by 1 + its index.

    `outer` is the likeliest outermost structure and `probability` its chance. `inner` is any structure nested in it.
    `torn` marks where that is in doubt, or where structures overlap, which one map cannot show.
    `spacing` is the grid's, in a prior's lengths, and `axes` are its axes' places among Z, Y and X.
    """

    outer: NDArray[Any]
    probability: NDArray[np.float32]
    inner: NDArray[Any]
    torn: Mask
    spacing: NDArray[np.float64]
    axes: tuple[int, ...]


@dataclass(frozen=True)
class CachedScanPredictor:
    plan: Plan
    heads: Sequence[Structure]
    parents: Mapping[str, str]
    compute: Compute

    @cached_property
    def members(self) -> list[list[int]]:
        """For each structure, its own index and those of all that is nested in it."""
        names = [head.name for head in self.heads]
        return [indices_within(name, names, self.parents) for name in names]

    @cached_property
    def nested(self) -> list[int]:
        """The indices of the structures that lie in another, innermost last."""
        own = depths([head.name for head in self.heads], self.parents)
        return sorted((index for index, depth in enumerate(own) if depth), key=own.__getitem__)

    @cached_property
    def outermost(self) -> dict[int, list[int]]:
        """The `members` of each of the others, by its index."""
        return {index: own for index, own in enumerate(self.members) if index not in self.nested}

    @torch.no_grad()
    def propose(
        self, network: Network, entry: Entry, slices: Tensor, run: range, more_tokens: int = 0
    ) -> RawPrediction:
        """Slices outside `run` are left empty. With `more_tokens`, the network sees the scan enlarged."""
        step_mm = _STEP_PX * (self.plan.preprocessing.pixel_mm or 0)
        plan = self.plan.replace(inference=Inference().replace(step_mm=step_mm))
        shown = F.interpolate(slices.float(), entry.slicing.input_px(more_tokens * STRIDE), mode="bilinear")
        sweep = SlidingWindow(network, plan, entry.slicing, shown, self.compute)
        shape = len(slices), *entry.size_px
        outer, inner = np.zeros((2, *shape), entry.code_type)
        probability, torn = np.zeros(shape, np.float32), np.zeros(shape, bool)
        overlapping = [index for index, head in enumerate(self.heads) if head.overlaps]
        for z, plane in sweep.every_slice(sweep.whole(run)):
            probabilities = F.interpolate(plane[None], entry.size_px, mode="bilinear")[0].cpu().numpy()
            for index in self.outermost:
                np.copyto(outer[z], index + 1, where=probabilities[index] > probability[z])
                np.maximum(probability[z], probabilities[index], out=probability[z])
            for index in self.nested:
                inner[z][probabilities[index] > 0.5] = index + 1
                torn[z] |= np.abs(probabilities[index] - 0.5) < _TORN
            torn[z] |= (probabilities[overlapping] > 0.5).sum(0) > 1
        axis = entry.slicing.axis
        return RawPrediction(
            outer, probability, inner, torn, self._spacing(entry), (axis, *(a for a in range(3) if a != axis))
        )

    def _spacing(self, entry: Entry) -> NDArray[np.float64]:
        slicing, pixel_mm = entry.slicing, self.plan.preprocessing.pixel_mm
        spacing_mm = [slicing.gap_mm, *np.divide(slicing.extent_px, entry.size_px) * pixel_mm] if pixel_mm else None
        return prior_spacing((slicing.count, *entry.size_px), spacing_mm)

    def pixels(self, entry: Entry, run: range) -> int:
        """About as many as the network has to look at."""
        step = max(int(_STEP_PX * (self.plan.preprocessing.pixel_mm or 0) / entry.slicing.gap_mm), 1)
        return math.prod(entry.slicing.input_px()) * len(run[::step])
