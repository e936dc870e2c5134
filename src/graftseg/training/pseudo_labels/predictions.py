"""A network's unfiltered prediction for one scan of a slice cache."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from graftseg.config.adaptation import DEFAULT_FILTERING, FilteringSettings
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


@dataclass(frozen=True)
class RawPrediction:
    """Maps of (slices, height, width) on the entry's grid, in which a structure is 1 + its index."""

    outer: NDArray[Any]
    """The most probable of the outermost structures."""
    probability: NDArray[np.float32]
    """The probability of `outer`."""
    inner: NDArray[Any]
    """The innermost nested structure that is predicted, or 0."""
    ambiguous: Mask
    """The voxels where `inner` is uncertain, or where structures overlap, which one label map cannot show."""
    spacing: NDArray[np.float64]
    """The grid's spacing, in the lengths of a prior."""
    axes: tuple[int, ...]
    """Which of Z, Y and X each of the grid's axes is."""


@dataclass
class CachedScanPredictor:
    """Sliding-window inference on cached scans, for the teacher and for the quality estimates.

    `members` has, for each structure, its own index and those of the structures in it. `nested` lists the structures
    that lie in another, innermost last, and `outermost` maps each of the rest to its members.
    """

    plan: Plan
    heads: Sequence[Structure]
    parents: Mapping[str, str]
    compute: Compute
    settings: FilteringSettings = DEFAULT_FILTERING

    def __post_init__(self) -> None:
        names = [head.name for head in self.heads]
        depth = depths(names, self.parents)
        self.members = [indices_within(name, names, self.parents) for name in names]
        self.nested = sorted((index for index in range(len(names)) if depth[index]), key=depth.__getitem__)
        self.outermost = {index: members for index, members in enumerate(self.members) if not depth[index]}

    @torch.no_grad()
    def predict(
        self, network: Network, entry: Entry, slices: Tensor, indices: range, more_tokens: int = 0
    ) -> RawPrediction:
        """Predict the slices at `indices`, and leave the others empty. `more_tokens` enlarges the network's input."""
        plan = self.plan.replace(inference=Inference().replace(step_mm=self._step_mm))
        resized = F.interpolate(slices.float(), entry.slicing.input_px(more_tokens * STRIDE), mode="bilinear")
        window = SlidingWindow(network, plan, entry.slicing, resized, self.compute)
        shape = len(slices), *entry.size_px
        outer, inner = np.zeros((2, *shape), entry.code_type)
        probability, ambiguous = np.zeros(shape, np.float32), np.zeros(shape, bool)
        overlapping = [index for index, head in enumerate(self.heads) if head.overlaps]
        for z, plane in window.every_slice(window.whole(indices)):
            probabilities = F.interpolate(plane[None], entry.size_px, mode="bilinear")[0].cpu().numpy()
            for index in self.outermost:
                np.copyto(outer[z], index + 1, where=probabilities[index] > probability[z])
                np.maximum(probability[z], probabilities[index], out=probability[z])
            for index in self.nested:
                inner[z][probabilities[index] > 0.5] = index + 1
                ambiguous[z] |= np.abs(probabilities[index] - 0.5) < self.settings.nested_margin
            ambiguous[z] |= (probabilities[overlapping] > 0.5).sum(0) > 1
        slicing, pixel_mm = entry.slicing, plan.preprocessing.pixel_mm
        spacing_mm = [slicing.gap_mm, *np.divide(slicing.extent_px, entry.size_px) * pixel_mm] if pixel_mm else None
        axes = slicing.axis, *(axis for axis in range(3) if axis != slicing.axis)
        return RawPrediction(outer, probability, inner, ambiguous, prior_spacing(shape, spacing_mm), axes)

    def pixels(self, entry: Entry, indices: range) -> int:
        """Return about how many pixels pass through the network when these slices are predicted."""
        step = max(int(self._step_mm / entry.slicing.gap_mm), 1)
        return math.prod(entry.slicing.input_px()) * len(indices[::step])

    @property
    def _step_mm(self) -> float:
        return self.settings.slice_step_px * (self.plan.preprocessing.pixel_mm or 0)
