"""Chances on the scan's own grid. Each structure's are resampled only where it has any, a slice at a time."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from graftseg.labels.boxes import Box
from graftseg.scans.writing import CERTAIN

Move = Callable[[NDArray[Any]], NDArray[Any]]
"""Puts a map (Z, Y, X) on another grid."""

_NEGLIGIBLE = 0.018


@dataclass(frozen=True)
class Patch:
    """The chances of the head at `place`, within a `box` of a slice's rows and columns. Outside it they are 0."""

    place: int
    box: Box
    probabilities: NDArray[np.float32]


def resample_probabilities(probabilities: NDArray[np.float32], shape: tuple[int, ...]) -> list[Patch]:
    """From a slice's chances (heads, h, w), resampled bilinearly to `shape`."""
    is_likely = probabilities > _NEGLIGIBLE
    held_rows, found = np.any(is_likely, 2), []
    for place in np.flatnonzero(held_rows.any(1)).tolist():
        rows, above, below, down = _reach(held_rows[place], shape[0])
        columns, left, right, across = _reach(is_likely[place].any(0), shape[1])
        if len(down) and len(across):  # on a coarser grid, a speck may lie between the pixels
            part = probabilities[place, above[0] : below[-1] + 1]
            wide = _between(part.take(left, 1), part.take(right, 1), across)
            tall = _between(wide[above - above[0]], wide[below - above[0]], down[:, None])
            found.append(Patch(place, (rows, columns), tall))
    return found


def _between(
    first: NDArray[np.float32], second: NDArray[np.float32], share: NDArray[np.float32]
) -> NDArray[np.float32]:
    """In place, since a photograph's take tens of megabytes."""
    second -= first
    second *= share
    first += second
    return first


def _reach(held: NDArray[np.bool_], new: int) -> tuple[slice, NDArray[np.intp], NDArray[np.intp], NDArray[np.float32]]:
    """The new pixels along an axis that draw on the old ones which are `held`, and their `_neighbours`."""
    (before, after, share), places = _neighbours(len(held), new), held.nonzero()[0]
    span = slice(int(after.searchsorted(places[0])), int(before.searchsorted(places[-1], "right")))
    return span, before[span], after[span], share[span]


@functools.lru_cache(16)
def _neighbours(old: int, new: int) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.float32]]:
    """For each new pixel along an axis: the old ones on either side of it, and the share of the second."""
    places = ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)
    before = places.astype(np.intp)
    return before, np.minimum(before + 1, old - 1), (places - before).astype(np.float32)


@dataclass
class ProbabilityMap:
    """One structure's chances in a scan of `shape`, kept as compressed patches until they are asked for."""

    shape: tuple[int, ...]
    _patches: list[tuple[tuple[int | slice, ...], bytes]] = field(default_factory=list)
    _moves: tuple[Move, ...] = ()

    def moved(self, move: Move) -> ProbabilityMap:
        return replace(self, _moves=(*self._moves, move))

    def add(self, axis: int, index: int, patch: Patch) -> None:
        at: tuple[int | slice, ...] = (*patch.box[:axis], index, *patch.box[axis:])
        self._patches.append(
            (at, isal_zlib.compress(np.rint(patch.probabilities * CERTAIN).astype(np.uint8).tobytes()))
        )

    def volume(self) -> NDArray[np.uint8]:
        """(Z, Y, X), from 0 to `CERTAIN`."""
        volume = np.zeros(self.shape, np.uint8)
        for at, packed in self._patches:
            volume[at] = np.frombuffer(isal_zlib.decompress(packed), np.uint8).reshape(volume[at].shape)
        return functools.reduce(lambda values, move: move(values), self._moves, volume)
