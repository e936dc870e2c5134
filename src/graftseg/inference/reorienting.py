"""Volumes whose voxels are flipped or swapped against their header, and arrays that have no header at all."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graftseg.inference.anatomy import anatomical_fit
from graftseg.inference.sweep.drawing import Drawing
from graftseg.inference.sweep.slicing import THICK, acquired_axis
from graftseg.scans import Geometry, Scan
from graftseg.store.records import Expert, organ_priors

_SAMPLED_SLICES = 10
_GOOD_FIT = 0.6
_CLEARLY_BETTER, _LEAST_GAIN = 1.3, 0.12


@dataclass(frozen=True)
class Turn:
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
        return values[self._steps].transpose(np.argsort(self.axes)).copy()

    @property
    def _steps(self) -> tuple[slice, ...]:
        return tuple(slice(None, None, -1 if flip else 1) for flip in self.flips)

    def mirrored(self, axis: int) -> "Turn":
        return replace(self, flips=tuple(flip != (index == axis) for index, flip in enumerate(self.flips)))


AS_STORED = Turn()


def turned_samples(scan: Scan, expert: Expert) -> Iterator[tuple[Turn, Scan]]:
    """A few of the scan's slices in each orientation that they could have, but for the order of the slices."""
    target, spacing = _slice_axis(scan, expert), scan.geometry.spacing_mm
    is_thick = max(spacing) >= THICK * min(spacing) or 1 in scan.geometry.shape
    across = scan.geometry.shape.index(1) if 1 in scan.geometry.shape else int(np.argmax(spacing))
    for source in dict.fromkeys([target, across] if is_thick else range(3)):
        sample = _sampled(scan, source)
        for axes in (axes for axes in itertools.permutations(range(3)) if axes[target] == source):
            for flips in (flips for flips in itertools.product((False, True), repeat=3) if not flips[target]):
                yield Turn(axes, flips), Turn(axes, flips).apply(sample)


def best_oriented(scan: Scan, turn: Turn, expert: Expert, segment: Callable[[Scan], Drawing]) -> tuple[Turn, Drawing]:
    """The expert's segmentation under `turn` or, if its organs come out clearly better so, under another."""
    organs, drawing = organ_priors(expert.heads, expert.parents), segment(turn.apply(scan))
    if scan.is_picture or not organs or (fit := anatomical_fit(drawing.findings, organs)) >= _GOOD_FIT:
        return turn, drawing

    def evidence(candidate: tuple[Turn, Scan]) -> float:
        findings = segment(candidate[1]).findings
        gain = 1 if candidate[0] == turn else _CLEARLY_BETTER
        return sum(findings[name].fit for name in organs if name in findings) / gain

    def is_better(new: float, old: float) -> bool:
        return new > max(_CLEARLY_BETTER * old, old + _LEAST_GAIN)

    other, _ = max(turned_samples(scan, expert), key=lambda candidate: (evidence(candidate), candidate[0] == turn))
    again = drawing if other == turn else segment(other.apply(scan))
    # Single slices look the same from either end. Only the organs' arrangement shows which end is which.
    axis = _slice_axis(other.apply(scan), expert)
    if is_better(anatomical_fit(again.findings, organs, axis), anatomical_fit(again.findings, organs)):
        other = other.mirrored(axis)
        again = segment(other.apply(scan))
    return (other, again) if is_better(anatomical_fit(again.findings, organs), fit) else (turn, drawing)


def _slice_axis(scan: Scan, expert: Expert) -> int:
    axis = expert.plan.view.slice_axis
    return acquired_axis(scan) if axis is None else axis


def _sampled(scan: Scan, axis: int) -> Scan:
    steps = [max(scan.geometry.shape[axis] // _SAMPLED_SLICES, 1) if each == axis else 1 for each in range(3)]
    pixels = scan.pixels[:, *(slice(step // 2, None, step) for step in steps)]
    z, y, x = pixels.shape[1:]
    return replace(scan, pixels=pixels, geometry=Geometry((z, y, x), scan.geometry.affine @ np.diag([*steps, 1.0])))
