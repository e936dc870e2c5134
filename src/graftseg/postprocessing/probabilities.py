"""Probabilities on the scan's own grid. They are resampled slice by slice, and only around each structure."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from graftseg.labels.boxes import Box
from graftseg.scans.writing import PROBABILITY_SCALE

GridTransform = Callable[[NDArray[Any]], NDArray[Any]]
"""A function that puts a map (Z, Y, X) on another grid."""


@dataclass(frozen=True)
class ProbabilityCrop:
    """The probabilities of the head with index `head`, within a `box` of one slice. Outside the box they are 0."""

    head: int
    box: Box
    probabilities: NDArray[np.float32]


def resample_probabilities(
    probabilities: NDArray[np.float32], shape: tuple[int, ...], negligible: float
) -> list[ProbabilityCrop]:
    """Resample a slice's probabilities (heads, h, w) bilinearly to `shape`, around those that are not `negligible`."""
    is_likely = probabilities > negligible
    likely_rows, found = np.any(is_likely, 2), []
    for head in np.flatnonzero(likely_rows.any(1)).tolist():
        rows, above, below, down = _affected(likely_rows[head], shape[0])
        columns, left, right, across = _affected(is_likely[head].any(0), shape[1])
        if len(down) and len(across):  # on a coarser grid, a speck may lie between the pixels
            part = probabilities[head, above[0] : below[-1] + 1]
            wide = _lerp(part.take(left, 1), part.take(right, 1), across)
            tall = _lerp(wide[above - above[0]], wide[below - above[0]], down[:, None])
            found.append(ProbabilityCrop(head, (rows, columns), tall))
    return found


def _lerp(first: NDArray[np.float32], second: NDArray[np.float32], weight: NDArray[np.float32]) -> NDArray[np.float32]:
    """Interpolate linearly. It works in place, since a photograph's probabilities take tens of megabytes."""
    second -= first
    second *= weight
    first += second
    return first


def _affected(
    likely: NDArray[np.bool_], new: int
) -> tuple[slice, NDArray[np.intp], NDArray[np.intp], NDArray[np.float32]]:
    """Return the span of new pixels along an axis that depend on a `likely` old one, and their `_neighbours`."""
    (before, after, weight), indices = _neighbours(len(likely), new), likely.nonzero()[0]
    span = slice(int(after.searchsorted(indices[0])), int(before.searchsorted(indices[-1], "right")))
    return span, before[span], after[span], weight[span]


@functools.lru_cache(16)
def _neighbours(old: int, new: int) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.float32]]:
    """Return the old pixels on either side of each new pixel along an axis, and the weight of the second."""
    coordinates = ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)
    before = coordinates.astype(np.intp)
    return before, np.minimum(before + 1, old - 1), (coordinates - before).astype(np.float32)


@dataclass
class ProbabilityMap:
    """One structure's probabilities in a scan of `shape`, kept as compressed crops until they are asked for."""

    shape: tuple[int, ...]
    _crops: list[tuple[tuple[int | slice, ...], bytes]] = field(default_factory=list)
    _transforms: tuple[GridTransform, ...] = ()

    def transformed(self, transform: GridTransform) -> ProbabilityMap:
        return replace(self, _transforms=(*self._transforms, transform))

    def add(self, axis: int, index: int, crop: ProbabilityCrop) -> None:
        at: tuple[int | slice, ...] = (*crop.box[:axis], index, *crop.box[axis:])
        quantised = np.rint(crop.probabilities * PROBABILITY_SCALE).astype(np.uint8)
        self._crops.append((at, isal_zlib.compress(quantised.tobytes())))

    def volume(self) -> NDArray[np.uint8]:
        """Return the probabilities (Z, Y, X) as bytes, from 0 to `PROBABILITY_SCALE`."""
        volume = np.zeros(self.shape, np.uint8)
        for at, packed in self._crops:
            volume[at] = np.frombuffer(isal_zlib.decompress(packed), np.uint8).reshape(volume[at].shape)
        return functools.reduce(lambda values, transform: transform(values), self._transforms, volume)
