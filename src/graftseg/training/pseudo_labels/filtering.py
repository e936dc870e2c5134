"""Filter the teacher's prediction into pseudo-labels that are safe to train on.

A network that is trained on its own predictions learns their errors too. So each prediction is checked against two
things that the network does not know: the prior of each structure, and that an organ has about one intensity
throughout a scan. Each voxel ends as a structure, as background, or as unknown, which the loss ignores.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor
from torch.nn import functional as F

from graftseg.config.adaptation import FilteringSettings
from graftseg.labels.maps import Mask
from graftseg.store.priors import Prior
from graftseg.training.pseudo_labels.candidates import Component, find_candidates, select_components
from graftseg.training.pseudo_labels.predictions import RawPrediction
from graftseg.transforms.label_codes import EncodedLabels
from graftseg.transforms.slice_cache import DARK, Entry

_IN_PLANE = (1, 3, 3)


@dataclass(frozen=True)
class PseudoLabels:
    """One scan's filtered labels. `false_positives` are the voxels that were predicted, but became background.

    `scores` rank each structure that was found against the same structure in other scans.
    """

    encoded: EncodedLabels
    scores: dict[int, float]
    false_positives: Mask


def filter_pseudo_labels(
    prediction: RawPrediction,
    entry: Entry,
    slices: Tensor,
    outermost: Mapping[int, Sequence[int]],
    priors: Sequence[Prior | None],
    keeps_dim_rim: bool,
    settings: FilteringSettings,
) -> PseudoLabels:
    """Filter the `outermost` structures in five steps. A nested one is kept where the structure around it is."""
    steps = _Steps(prediction, entry, slices, priors, settings)
    # 1. Threshold each structure, and lower the threshold of one that has to be there until it is found.
    candidates = {index: steps.threshold(index) for index in outermost}
    # 2. Keep the connected component whose size and position best match the prior.
    selected = select_components(candidates, prediction, priors, settings)
    # 3. Measure each organ's intensity in that component, drop the voxels that do not match it, and select again.
    for index, component in selected.items():
        if steps.measure_intensity(index, component):
            candidates[index] = steps.match_intensity(index, component)
    selected = select_components(candidates, prediction, priors, settings)
    # 4. Label the selected components, and mark the uncertain voxels around them as unknown.
    for index, component in selected.items():
        steps.label(index, component, keeps_dim_rim)
    # 5. Make the rest background, except where it may hold a faint lesion or a missed organ.
    return steps.finish(selected, outermost)


@dataclass(frozen=True)
class _Intensity:
    """An organ's intensity in one scan: for each channel, the middle of a range and half of its width.

    Only an organ that was predicted too small `may_grow`. Any other would spread through all tissue of its intensity.
    """

    middles: NDArray[np.float32]
    tolerances: NDArray[np.float32]
    may_grow: bool

    def matches(self, values: NDArray[np.float32]) -> Mask:
        channels = zip(values, self.middles, self.tolerances, strict=True)
        mask: Mask = np.all([np.abs(channel - middle) < tolerance for channel, middle, tolerance in channels], 0)
        return mask


class _Steps:
    """The steps of `filter_pseudo_labels`, in order, with what each leaves for the next."""

    def __init__(
        self,
        prediction: RawPrediction,
        entry: Entry,
        slices: Tensor,
        priors: Sequence[Prior | None],
        settings: FilteringSettings,
    ) -> None:
        self.prediction, self.priors, self.settings = prediction, priors, settings
        self.image = F.avg_pool2d(slices.float(), 3, 1, 1, count_include_pad=False).movedim(1, 0).numpy()
        self.is_bright = (slices > (entry.darkest + DARK)[:, None, None]).any(1).numpy()
        self.voxels: dict[int, NDArray[np.intp]] = {}  # the flat indices of those that could be each structure's
        self.thresholds: dict[int, float] = {}
        self.intensities: dict[int, _Intensity] = {}
        self.codes, self.unknown = np.zeros_like(prediction.outer), prediction.ambiguous.copy()

    def threshold(self, index: int) -> list[Component]:
        """Threshold at 0.5. If nearly every scan has the structure, lower that until it has a plausible size."""
        prediction, prior, floor = self.prediction, self.priors[index], self.settings.least_probability
        voxels, threshold = np.flatnonzero((prediction.outer == index + 1) & (prediction.probability >= floor)), 0.5
        if prior and prior.is_expected:
            usual, bright = prior.size / prediction.spacing.prod(), voxels[self.is_bright.take(voxels)]
            if not prior.is_dark and len(bright) > self.settings.bright_share * usual:
                voxels = bright
            least, ordered = usual / math.exp(2 * prior.log_size.scatter), np.sort(prediction.probability.take(voxels))
            threshold = min(float(ordered[-math.ceil(least)]), 0.5) if least < len(ordered) else floor
        self.voxels[index], self.thresholds[index] = voxels, threshold
        return find_candidates(self._thresholded(index), prediction, prior, self.settings)

    def measure_intensity(self, index: int, component: Component) -> bool:
        """Measure an organ's intensity from the narrowest range that holds half of it. Return whether that worked."""
        prediction, prior, settings = self.prediction, self.priors[index], self.settings
        own = component.mask & (prediction.inner[component.box] == 0)
        if not (prior and prior.is_organ and own.any()):
            return False
        if ndimage.minimum_filter(own, _IN_PLANE, mode="constant").sum() < settings.interior_share * own.sum():
            return False  # a thin wall's values are mixed with its neighbours' throughout
        image, probabilities = self.image[:, *component.box], prediction.probability[component.box][own]
        inside, around = image[:, own], image[:, ~component.mask]
        ordered = np.sort(inside[:, probabilities >= np.quantile(probabilities, 0.3)])
        half = ordered.shape[1] // 2
        widths = ordered[:, half:] - ordered[:, : ordered.shape[1] - half]
        low, width = ordered[np.arange(len(ordered)), widths.argmin(1)], widths.min(1)
        # Half of a normal distribution spans 1.35 standard deviations. The deviation is at least a tenth of the
        # contrast, since a bright organ fades towards its edges and with the coil's field.
        contrast = np.abs(low - np.median(around, 1)) if around.size else 0
        deviation = np.maximum(width / 1.35, 0.1 * contrast).clip(0.1)
        relative_size = component.mask.sum() * prediction.spacing.prod() / prior.size
        may_grow = bool(relative_size < settings.small_share)
        intensity = _Intensity(low + width / 2, settings.intensity_tolerance_sd * deviation, may_grow)
        # An organ may have two intensities. It is cut to one only if that is most of it, or if it is too large.
        share = intensity.matches(inside).mean()
        if share >= settings.uniform_share or relative_size**2 * share > 1:
            self.intensities[index] = intensity
        return index in self.intensities

    def match_intensity(self, index: int, component: Component) -> list[Component]:
        """Threshold an organ again, and keep only the voxels that have its intensity or are nested in it."""
        intensity, settings = self.intensities[index], self.settings
        mask = self._thresholded(index, settings.growth_factor if intensity.may_grow else 1)
        z, y, x = np.unravel_index(np.flatnonzero(mask), mask.shape)
        mask[z, y, x] = intensity.matches(self.image[:, z, y, x]) | (self.prediction.inner[z, y, x] > 0)
        if _opened(component.mask).sum() > settings.opening_share * component.mask.sum():
            mask = _opened(mask)
        return find_candidates(mask, self.prediction, self.priors[index], settings)

    def label(self, index: int, component: Component, keeps_dim_rim: bool) -> None:
        """Write a component into `codes`, and mark the uncertain voxels in and around it as `unknown`."""
        prediction, settings, intensity = self.prediction, self.settings, self.intensities.get(index)
        reach_px = settings.growing_reach_px if intensity and intensity.may_grow else settings.reach_px
        reach = np.round(reach_px * prediction.spacing[1:].mean() / prediction.spacing).astype(int)
        box = tuple(slice(max(s.start - r - 1, 0), s.stop + r + 1) for s, r in zip(component.box, reach, strict=True))
        mask, thresholded = component.mask_in(prediction)[box], self._thresholded(index)[box]
        probability, confident = prediction.probability[box], settings.confident_probability
        if intensity:
            matching = intensity.matches(self.image[:, *box])
            mask, uncertain = _outline(mask, thresholded, matching, reach, intensity.may_grow)
            # An organ's rim and ends may be dimmer than its middle. Cutting them in every round would erode it.
            if keeps_dim_rim:
                beside = ndimage.maximum_filter(mask, tuple(2 * np.maximum(reach // 2, 1) + 1))
                mask |= thresholded & beside & (probability > confident)
                uncertain &= ~mask
            uncertain |= mask & thresholded & (probability < confident * 2 * self.thresholds[index])
        else:
            possible = (prediction.outer[box] == index + 1) & (probability > settings.uncertain_probability)
            uncertain = ndimage.binary_propagation(mask, mask=possible | mask) & (probability < confident)
        self.codes[box][mask & (thresholded | (probability < 0.5))] = index + 1  # a neighbour may match in intensity
        self.unknown[box] |= uncertain

    def finish(self, selected: Mapping[int, Component], outermost: Mapping[int, Sequence[int]]) -> PseudoLabels:
        """Decide which unlabelled voxels are background, and add the nested structures."""
        prediction, settings, codes, unknown = self.prediction, self.settings, self.codes, self.unknown
        probability, annotated = prediction.probability, np.ones(len(self.priors), bool)
        is_unsure = probability < settings.confident_probability
        for index, members in outermost.items():
            if not ((prior := self.priors[index]) and prior.is_expected):  # a faint lesion may be a true one
                unknown |= (prediction.outer == index + 1) & (probability > settings.uncertain_probability) & is_unsure
            elif index not in selected:  # a missed organ lies somewhere, so no voxel is known to be outside it
                annotated[members] = False
        unknown &= (codes == 0) | is_unsure | prediction.ambiguous
        false_positives = (probability > settings.false_positive_probability) & (codes == 0) & ~unknown
        np.copyto(codes, prediction.inner, where=(codes > 0) & (prediction.inner > 0))
        codes[unknown] = len(annotated) + 1
        scores = {index: component.probability * component.fit**0.25 for index, component in selected.items()}
        return PseudoLabels(EncodedLabels.plain(codes, annotated.tolist()), scores, false_positives)

    def _thresholded(self, index: int, factor: float = 1) -> Mask:
        """Return the structure's voxels whose probability reaches its threshold times `factor`."""
        voxels, mask = self.voxels[index], np.zeros(self.codes.shape, bool)
        mask.put(voxels, self.prediction.probability.take(voxels) >= self.thresholds[index] * factor)
        return mask


def _outline(mask: Mask, thresholded: Mask, matching: Mask, reach: NDArray[np.intp], grows: bool) -> tuple[Mask, Mask]:
    """Return an organ with its partial-volume rim, and the uncertain voxels: its holes, and matching tissue nearby."""
    filled = ndimage.binary_fill_holes(mask, ndimage.generate_binary_structure(2, 1)[None])
    mask = filled & (mask | matching)
    mask |= _dilated(mask) & (thresholded | matching if grows else thresholded)
    near = _opened(matching & ndimage.maximum_filter(mask, tuple(2 * reach + 1)))
    return mask, (_dilated(ndimage.binary_propagation(mask, mask=near | mask)) | filled) & ~mask


def _dilated(mask: Mask) -> Mask:
    return ndimage.maximum_filter(mask, _IN_PLANE)


def _opened(mask: Mask) -> Mask:
    return _dilated(ndimage.minimum_filter(mask, _IN_PLANE))
