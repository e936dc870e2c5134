"""Volumes whose voxels are flipped or swapped against their header, and arrays that have no header at all."""

import itertools
from collections.abc import Collection, Container, Iterable, Iterator
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graftseg.inference.segmenting import InferenceOptions, LoadedExpert
from graftseg.postprocessing.plausibility import anatomical_fit
from graftseg.postprocessing.segmentation import Segmentation
from graftseg.scans import Geometry, Scan
from graftseg.scans.modality import THICK, acquired_axis
from graftseg.store.records import Expert, organ_priors
from graftseg.transforms.preprocessing import cropped

_FIRST_SLICES, _MORE_SLICES, _FINALISTS = 4, 10, 3
_CLOSE_FIT, _GOOD_FIT, _POOR_FIT = 0.9, 0.7, 0.35
_CLEARLY_BETTER, _LEAST_GAIN = 1.2, 0.1
_CONFIDENCE_SLACK = 0.01
_MIRRORINGS = [axes for count in (1, 2, 3) for axes in itertools.combinations(range(3), count)]


@dataclass(frozen=True)
class Reorientation:
    """For each of Z, Y and X: the scan's axis that it really is, and whether that runs the other way."""

    axes: tuple[int, ...] = (0, 1, 2)
    flips: tuple[bool, ...] = (False, False, False)

    def apply(self, scan: Scan) -> Scan:
        """For the network alone: the turned scan cannot be written back to the input's grid."""
        if self == AS_STORED:
            return scan
        pixels = scan.pixels.transpose(0, *np.add(self.axes, 1))[:, *self._steps].copy()
        z, y, x = pixels.shape[1:]
        return replace(scan, pixels=pixels, geometry=Geometry((z, y, x), scan.geometry.affine[:, [*self.axes, 3]]))

    def undo(self, values: NDArray[Any]) -> NDArray[Any]:
        return values[self._steps].transpose(np.argsort(self.axes).tolist()).copy()

    @property
    def _steps(self) -> tuple[slice, ...]:
        return tuple(slice(None, None, -1 if flip else 1) for flip in self.flips)

    def mirrored(self, *axes: int) -> Reorientation:
        return replace(self, flips=tuple(flip != (index in axes) for index, flip in enumerate(self.flips)))


AS_STORED = Reorientation()


def reoriented_samples(
    scan: Scan, expert: Expert, count: int, orientations: Container[Reorientation] | None = None
) -> Iterator[tuple[Reorientation, Scan]]:
    """About `count` slices of the scan in each orientation that they could have, or in those among `orientations`.

    The order of the slices stays, since single slices look the same from either end.
    """
    target, spacing = _slice_axis(scan, expert), scan.geometry.spacing_mm
    is_thick = max(spacing) >= THICK * min(spacing) or 1 in scan.geometry.shape
    across = scan.geometry.shape.index(1) if 1 in scan.geometry.shape else int(np.argmax(spacing))
    for source in dict.fromkeys([target, across] if is_thick else range(3)):
        sample = _sampled(scan, source, count)
        for axes in (axes for axes in itertools.permutations(range(3)) if axes[target] == source):
            for flips in (flips for flips in itertools.product((False, True), repeat=3) if not flips[target]):
                if orientations is None or Reorientation(axes, flips) in orientations:
                    yield Reorientation(axes, flips), Reorientation(axes, flips).apply(sample)


def best_oriented(
    scan: Scan, orientation: Reorientation, expert: Expert, loaded: LoadedExpert, options: InferenceOptions
) -> tuple[Reorientation, Segmentation]:
    """The expert's segmentation under `orientation` or, if its organs come out clearly better so, under another.

    Others are tried if the organs fit their priors poorly or, in a scan with no orientation of its own, not closely.
    One structure that keeps to no side says nothing of the orientation.
    """
    organs, segmentation = organ_priors(expert.heads, expert.parents), loaded.segment(orientation.apply(scan), options)
    if scan.is_2d or not organs or (len(organs) == 1 and expert.plan.augmentation.mirror):
        return orientation, segmentation

    tried = {orientation: segmentation}

    def attempt(way: Reorientation) -> None:
        if way in tried:
            return
        other = loaded.segment(way.apply(scan), options)
        # An unusually small organ fits its prior better with a false positive. That must not overrule a likely header.
        overrules = (
            scan.native.is_placed
            and orientation == AS_STORED
            and way != orientation.mirrored(_slice_axis(scan, expert))
        )
        if not overrules or _confidence(other, organs) > _confidence(segmentation, organs) - _CONFIDENCE_SLACK:
            tried[way] = other

    def fit(way: Reorientation, mirrored: Collection[int] = ()) -> float:
        return anatomical_fit(tried[way].measurements, organs, mirrored)

    is_doubtful = fit(orientation) < (_GOOD_FIT if scan.native.is_placed else _CLOSE_FIT)
    if is_doubtful:
        attempt(_likeliest(scan, orientation, expert, loaded))
    best = max(tried, key=fit)
    across = _slice_axis(best.apply(scan), expert)
    # The organs' arrangement shows the order of the slices, and any mirroring that a few slices did not.
    guesses = [
        (fit(way, axes), way.mirrored(*axes))
        for way in tried
        for axes in (_MIRRORINGS if is_doubtful else [(across,)])
        if all(scan.geometry.shape[way.axes[axis]] > 1 for axis in axes)
    ]
    expected, guess = max(guesses, key=lambda each: each[0], default=(0, best))
    if _is_better(expected, fit(best)):
        attempt(guess)
    if fit(best := max(tried, key=fit)) < _POOR_FIT and scan.geometry.shape[best.axes[across]] > 1:
        attempt(best.mirrored(across))
    for way in tried:
        orientation = way if _is_better(fit(way), fit(orientation)) else orientation
    return orientation, tried[orientation]


def _is_better(new: float, old: float) -> bool:
    return new > max(_CLEARLY_BETTER * old, old + _LEAST_GAIN)


def _confidence(segmentation: Segmentation, organs: Iterable[str]) -> float:
    return fmean(
        segmentation.measurements[name].confidence if name in segmentation.measurements else 0.5 for name in organs
    )


def _likeliest(scan: Scan, orientation: Reorientation, expert: Expert, loaded: LoadedExpert) -> Reorientation:
    """The orientation in which a few slices show the most of the organs. More slices decide among the best."""
    organs = organ_priors(expert.heads, expert.parents)

    def ranked(count: int, orientations: Container[Reorientation] | None = None) -> list[Reorientation]:
        found = {
            each: loaded.segment(sample, InferenceOptions(is_sample=True)).measurements
            for each, sample in reoriented_samples(scan, expert, count, orientations)
        }
        evidence = {each: sum(own[name].fit for name in organs if name in own) for each, own in found.items()}
        return sorted(evidence, key=lambda each: (evidence[each], each == orientation), reverse=True)

    first = ranked(_FIRST_SLICES)
    return orientation if first[0] == orientation else ranked(_MORE_SLICES, {orientation, *first[:_FINALISTS]})[0]


def _slice_axis(scan: Scan, expert: Expert) -> int:
    axis = expert.plan.preprocessing.slice_axis
    return acquired_axis(scan) if axis is None else axis


def _sampled(scan: Scan, axis: int, count: int) -> Scan:
    steps = [max(round(scan.geometry.shape[axis] / count), 1) if each == axis else 1 for each in range(3)]
    return cropped(scan, [slice(step // 2, None, step) for step in steps])
