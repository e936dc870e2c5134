"""Finding the true orientation of a volume that is flipped or transposed against its header, or that has none."""

import itertools
from collections.abc import Collection, Container, Iterable, Iterator
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graftseg.inference.segmenting import InferenceOptions, LoadedExpert
from graftseg.postprocessing.plausibility import anatomical_fit
from graftseg.postprocessing.segmentation import Segmentation
from graftseg.scans import Geometry, Scan
from graftseg.scans.modality import THICK_SLICE_RATIO, acquired_axis
from graftseg.scans.orientation import Orientation
from graftseg.store.records import Expert, organ_priors
from graftseg.transforms.preprocessing import cropped

_MIRRORINGS = [axes for count in (1, 2, 3) for axes in itertools.combinations(range(3), count)]


class Reorientation(Orientation):
    """The orientation of a scan's axes against the true Z, Y and X, where its header is wrong or missing."""

    def apply(self, scan: Scan) -> Scan:
        """Return the reoriented scan. It is only for the network, and cannot be written on the input's grid."""
        if self == AS_STORED:
            return scan
        pixels = self.to_canonical(np.moveaxis(scan.pixels, 0, -1)).copy()
        z, y, x = pixels.shape[1:]
        return replace(scan, pixels=pixels, geometry=Geometry((z, y, x), scan.geometry.affine[:, [*self.axes, 3]]))

    def undo(self, values: NDArray[Any]) -> NDArray[Any]:
        """Put a map of the reoriented scan back on the scan's own grid."""
        return self.from_canonical(values[None])[..., 0].copy()

    def mirrored(self, *axes: int) -> Reorientation:
        return replace(self, flips=tuple(flip != (index in axes) for index, flip in enumerate(self.flips)))


AS_STORED = Reorientation((0, 1, 2), (False, False, False))
_ALL = tuple(
    Reorientation(axes, flips)
    for axes in itertools.permutations(range(3))
    for flips in itertools.product((False, True), repeat=3)
)


def reoriented_samples(
    scan: Scan, expert: Expert, count: int, orientations: Container[Reorientation] = _ALL
) -> Iterator[tuple[Reorientation, Scan]]:
    """Yield about `count` slices of the scan in each orientation that it could have, or only in `orientations`.

    The order of the slices stays, since single slices look the same from either end.
    """
    target, spacing, shape = _slice_axis(scan, expert), scan.geometry.spacing_mm, scan.geometry.shape
    is_thick = max(spacing) >= THICK_SLICE_RATIO * min(spacing) or 1 in shape
    across = shape.index(1) if 1 in shape else int(np.argmax(spacing))
    for source in dict.fromkeys([target, across] if is_thick else range(3)):
        steps = [max(round(shape[source] / count), 1) if axis == source else 1 for axis in range(3)]
        sample = cropped(scan, [slice(step // 2, None, step) for step in steps])
        for each in _ALL:
            if each.axes[target] == source and not each.flips[target] and each in orientations:
                yield each, each.apply(sample)


def segment_in_best_orientation(
    scan: Scan, orientation: Reorientation, expert: Expert, loaded: LoadedExpert, options: InferenceOptions
) -> tuple[Reorientation, Segmentation]:
    """Segment the scan in `orientation`, or in another if the organs then fit their priors clearly better.

    Other orientations are tried if the fit is too poor to trust. A single structure that was trained with mirroring
    says nothing of the orientation. Returns the chosen orientation, and the segmentation in it.
    """
    organs, segmentation = organ_priors(expert.heads, expert.parents), loaded.segment(orientation.apply(scan), options)
    if scan.is_2d or not organs or (len(organs) == 1 and expert.plan.augmentation.mirror):
        return orientation, segmentation

    settings, tried = expert.plan.inference.orientation, {orientation: segmentation}

    def attempt(candidate: Reorientation) -> None:
        if candidate in tried:
            return
        other = loaded.segment(candidate.apply(scan), options)
        # An unusually small organ fits its prior better with a false positive. That must not overrule a likely header.
        is_reversal = candidate == orientation.mirrored(_slice_axis(scan, expert))
        overrules = scan.native.has_position and orientation == AS_STORED and not is_reversal
        if not overrules or _confidence(other, organs) > _confidence(segmentation, organs) - settings.confidence_slack:
            tried[candidate] = other

    def fit(candidate: Reorientation, mirrored: Collection[int] = ()) -> float:
        return anatomical_fit(tried[candidate].measurements, organs, mirrored)

    def is_better(new: float, old: float) -> bool:
        return new > max(settings.gain_factor * old, old + settings.least_gain)

    trusted_fit = settings.trusted_fit if scan.native.has_position else settings.trusted_fit_without_header
    is_doubtful = fit(orientation) < trusted_fit
    if is_doubtful:
        attempt(_likeliest(scan, orientation, expert, loaded))
    best = max(tried, key=fit)
    across = _slice_axis(best.apply(scan), expert)
    # The organs' arrangement shows the order of the slices, and any mirroring that a few slices did not.
    guesses = [
        (fit(candidate, axes), candidate.mirrored(*axes))
        for candidate in tried
        for axes in (_MIRRORINGS if is_doubtful else [(across,)])
        if all(scan.geometry.shape[candidate.axes[axis]] > 1 for axis in axes)
    ]
    expected, guess = max(guesses, key=lambda each: each[0], default=(0, best))
    if is_better(expected, fit(best)):
        attempt(guess)
    if fit(best := max(tried, key=fit)) < settings.reversing_fit and scan.geometry.shape[best.axes[across]] > 1:
        attempt(best.mirrored(across))
    for candidate in tried:
        orientation = candidate if is_better(fit(candidate), fit(orientation)) else orientation
    return orientation, tried[orientation]


def _confidence(segmentation: Segmentation, organs: Iterable[str]) -> float:
    return fmean(
        segmentation.measurements[name].confidence if name in segmentation.measurements else 0.5 for name in organs
    )


def _likeliest(scan: Scan, orientation: Reorientation, expert: Expert, loaded: LoadedExpert) -> Reorientation:
    """Return the orientation in which a few slices show the organs best. More slices decide among the finalists."""
    organs, settings = organ_priors(expert.heads, expert.parents), expert.plan.inference.orientation

    def ranked(count: int, orientations: Container[Reorientation] = _ALL) -> list[Reorientation]:
        found = {
            each: loaded.segment(sample, InferenceOptions(is_sample=True)).measurements
            for each, sample in reoriented_samples(scan, expert, count, orientations)
        }
        evidence = {each: sum(own[name].fit for name in organs if name in own) for each, own in found.items()}
        return sorted(evidence, key=lambda each: (evidence[each], each == orientation), reverse=True)

    first = ranked(settings.first_slices)
    finalists = {orientation, *first[: settings.finalists]}
    return orientation if first[0] == orientation else ranked(settings.final_slices, finalists)[0]


def _slice_axis(scan: Scan, expert: Expert) -> int:
    axis = expert.plan.preprocessing.slice_axis
    return acquired_axis(scan) if axis is None else axis
