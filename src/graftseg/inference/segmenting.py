"""One network on one scan: from the scan to probabilities, and from those to labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from graftseg.config.plan import Plan
from graftseg.inference.roi import find_roi_and_normalise
from graftseg.inference.sliding_window import SlidingWindow
from graftseg.inference.test_time_augmentation import tta_transforms
from graftseg.inference.tiling import Network
from graftseg.networks.cache import ModelCache
from graftseg.postprocessing.segmentation import Segmentation
from graftseg.postprocessing.steps import Grid, postprocess
from graftseg.runtime.devices import Compute
from graftseg.scans import Scan
from graftseg.store.records import Expert, Structure
from graftseg.transforms.padding import content_box
from graftseg.transforms.preprocessing import Slicing, cropped, normalised


@dataclass(frozen=True)
class InferenceOptions:
    """How one scan is segmented.

    `is_best` adds test-time augmentation, and `keeps_probabilities` keeps the probabilities beside the labels.
    `is_sample` says that the scan is only a few slices, far apart.
    """

    is_best: bool = False
    keeps_probabilities: bool = False
    is_sample: bool = False


DEFAULT_OPTIONS = InferenceOptions()


@dataclass(frozen=True)
class LoadedExpert:
    """A network with all that is needed to segment a scan. It may be a stored expert's, or one still in training."""

    network: Network
    plan: Plan
    heads: Sequence[Structure]
    parents: Mapping[str, str]
    compute: Compute

    @classmethod
    def of(cls, expert: Expert, cache: ModelCache) -> Self:
        """Load a stored expert by itself. No later expert can change what it segments."""
        return cls(cache.network(expert), expert.plan, expert.heads, expert.parents, cache.compute)

    @torch.no_grad()
    def segment(self, scan: Scan, options: InferenceOptions = DEFAULT_OPTIONS) -> Segmentation:
        """Preprocess the scan, find the region of interest, run the sliding window, and postprocess."""
        plan, shape = self.plan, scan.geometry.shape
        if box := content_box(scan, plan.preprocessing.content_share, plan.inference):
            margins = [(side.start, length - side.stop) for side, length in zip(box, shape, strict=True)]
            return self.segment(cropped(scan, box), options).transformed(lambda values: np.pad(values, margins))

        slicing = Slicing.of(scan, plan.preprocessing)
        slices = normalised(scan, plan.preprocessing.windows, slicing.axis, slicing.input_px())
        window = SlidingWindow(self.network, plan, slicing, slices, self.compute, tta_transforms(plan, options.is_best))
        region = None if options.is_sample else find_roi_and_normalise(window, self.heads, self.parents)
        planes = window.every_slice(region or window.whole(range(slicing.count)), may_skip_slices=not options.is_best)
        return postprocess(
            ((index, plane.cpu().numpy()) for index, plane in planes),
            Grid(shape, slicing.axis, None if scan.is_2d else scan.geometry.spacing_mm),
            self.heads,
            self.parents,
            plan.postprocessing,
            options.keeps_probabilities,
            is_whole_scan=not options.is_sample,
        )
