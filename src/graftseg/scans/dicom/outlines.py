"""Convert between a slice's mask and closed outlines of (row, column) points. Pixel centres are whole numbers."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from graftseg.scans.segments import BinaryMask

Outline = NDArray[np.float64]

ON_CENTRE_PIXELS = 0.02
"""A point this near a pixel's centre counts as lying on it, since coordinates are stored rounded."""

_STEPS = ((0, 1), (1, 0), (0, -1), (-1, 0))  # Right, down, left and up: each step is a right turn.
_STARTS = ((0, 0), (0, 1), (1, 1), (1, 0))  # A pixel's side in each direction starts at this corner.


def fill(outlines: Sequence[Outline], shape: tuple[int, ...]) -> BinaryMask:
    """Return the mask of the pixels whose centres lie inside an odd number of the outlines, or on one of them."""
    starts = np.concatenate(outlines)
    ends = np.concatenate([np.roll(outline, -1, axis=0) for outline in outlines])
    starts, ends = (np.where(np.abs(p - p.round()) < ON_CENTRE_PIXELS, p.round(), p) for p in (starts, ends))
    low, high = (
        np.ceil(pick(starts[:, 0], ends[:, 0])).clip(0, shape[0]).astype(np.intp) for pick in (np.minimum, np.maximum)
    )
    edges, nth = _repeat_indices(high - low)
    rows, start, run = low[edges] + nth, starts[edges], (ends - starts)[edges]
    columns = np.ceil(start[:, 1] + (rows - start[:, 0]) * run[:, 1] / run[:, 0]).clip(0, shape[1]).astype(np.intp)
    crossings = np.zeros((shape[0], shape[1] + 1), np.bool_)
    np.logical_xor.at(crossings, (rows, columns), True)
    mask: BinaryMask = np.logical_xor.accumulate(crossings, axis=1)[:, :-1]
    centres = _centres_on(starts, ends)
    mask[tuple(centres[((centres >= 0) & (centres < shape)).all(axis=1)].T)] = True
    return mask


def trace(mask: BinaryMask) -> Iterator[Outline]:
    """Yield an outline along the pixel edges of each connected component, from which `fill` restores it exactly.

    A hole is joined to the outline around it by a channel of no width. This is DICOM's keyhole technique, which reads
    the same whether a program takes the union of a slice's outlines or their exclusive or.
    """
    from scipy import ndimage

    for box in filter(None, ndimage.find_objects(mask.view(np.uint8))):
        inside = np.pad(mask[box], 1)
        sides = [inside & ~np.roll(inside, (step[1], -step[0]), axis=(0, 1)) for step in _STEPS]
        gaps, _ = ndimage.label(~inside, np.ones((3, 3)))
        for number, (rows, columns) in enumerate(filter(None, ndimage.find_objects(gaps)[1:]), start=2):
            row, column = rows.start - 1, columns.start + int(np.argmax(gaps[rows.start, columns] == number))
            while inside[row, column - 1] and inside[row, column]:
                sides[1][row, column - 1] = sides[3][row, column] = True
                row -= 1
        for corners in _loops(sides):
            yield np.array(corners) + np.array([box[0].start, box[1].start]) - 1.5


def _loops(sides: Sequence[BinaryMask]) -> Iterator[list[tuple[int, int]]]:
    """Yield the corners of each loop along the sides, keeping the pixels on the right and preferring right turns."""
    edges = {
        (row, column, heading)
        for heading, side in enumerate(sides)
        for row, column in (np.argwhere(side) + _STARTS[heading]).tolist()
    }
    unvisited = set(edges)
    for edge in sorted(edges):
        corners = []
        while edge in unvisited:
            unvisited.remove(edge)
            heading = edge[2]
            row, column = edge[0] + _STEPS[heading][0], edge[1] + _STEPS[heading][1]
            edge = next(onward for turn in (1, 0, 3) if (onward := (row, column, (heading + turn) % 4)) in edges)
            if edge[2] != heading:
                corners.append((row, column))
        if corners:
            yield corners


def _centres_on(starts: Outline, ends: Outline) -> NDArray[np.intp]:
    """Return the pixel centres that are points of an outline, or that lie on an edge between two such points."""
    from_centre, to_centre = ((points == points.round()).all(axis=1) for points in (starts, ends))
    first = starts[from_centre].astype(np.intp)
    run = ((ends - starts) * to_centre[:, None])[from_centre].astype(np.intp)
    counts = np.gcd(run[:, 0], run[:, 1]).clip(1)
    edges, nth = _repeat_indices(counts)
    return np.asarray(first[edges] + nth[:, None] * (run // counts[:, None])[edges])


def _repeat_indices(counts: NDArray[np.intp]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return each index i repeated `counts[i]` times, and an array that numbers each index's repeats from 0."""
    indices = np.repeat(np.arange(len(counts)), counts)
    return indices, np.arange(len(indices)) - (np.cumsum(counts) - counts)[indices]
