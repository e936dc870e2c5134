"""Between a slice's mask and closed outlines of (row, column) points. Whole numbers are pixels' centres."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from graftseg.scans.segments import BinaryMask

Outline = NDArray[np.float64]

ON_CENTRE_PIXELS = 0.02
"""A point this near a pixel's centre lies on it: coordinates are stored rounded."""

_STEPS = ((0, 1), (1, 0), (0, -1), (-1, 0))  # right, down, left, up: each is a right turn from the one before
_STARTS = ((0, 0), (0, 1), (1, 1), (1, 0))  # the corner of a pixel at which its side in that direction starts


def fill(outlines: Sequence[Outline], shape: tuple[int, ...]) -> BinaryMask:
    """The pixels whose centres lie inside an odd number of the outlines, or on one of them."""
    starts = np.concatenate(outlines)
    ends = np.concatenate([np.roll(outline, -1, axis=0) for outline in outlines])
    starts, ends = (np.where(np.abs(p - p.round()) < ON_CENTRE_PIXELS, p.round(), p) for p in (starts, ends))
    low, high = (
        np.ceil(pick(starts[:, 0], ends[:, 0])).clip(0, shape[0]).astype(np.intp) for pick in (np.minimum, np.maximum)
    )
    edges, nth = _spread(high - low)
    rows, start, run = low[edges] + nth, starts[edges], (ends - starts)[edges]
    columns = np.ceil(start[:, 1] + (rows - start[:, 0]) * run[:, 1] / run[:, 0]).clip(0, shape[1]).astype(np.intp)
    crossings = np.zeros((shape[0], shape[1] + 1), np.bool_)
    np.logical_xor.at(crossings, (rows, columns), True)
    mask: BinaryMask = np.logical_xor.accumulate(crossings, axis=1)[:, :-1]
    centres = _centres_on(starts, ends)
    mask[tuple(centres[((centres >= 0) & (centres < shape)).all(axis=1)].T)] = True
    return mask


def trace(mask: BinaryMask) -> Iterator[Outline]:
    """An outline along the pixels' edges for each piece, which `fill` turns back into exactly that piece.

    A hole is joined to the outline around it by a channel of no width: DICOM's keyhole, which reads the same
    whether a program adds a slice's outlines up or lets them cancel.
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
    """The corners of each round along the sides, keeping the pixels to the right and turning right where it can."""
    edges = {
        (row, column, heading)
        for heading, side in enumerate(sides)
        for row, column in (np.argwhere(side) + _STARTS[heading]).tolist()
    }
    left = set(edges)
    for edge in sorted(edges):
        corners = []
        while edge in left:
            left.remove(edge)
            heading = edge[2]
            row, column = edge[0] + _STEPS[heading][0], edge[1] + _STEPS[heading][1]
            edge = next(onward for turn in (1, 0, 3) if (onward := (row, column, (heading + turn) % 4)) in edges)
            if edge[2] != heading:
                corners.append((row, column))
        if corners:
            yield corners


def _centres_on(starts: Outline, ends: Outline) -> NDArray[np.intp]:
    """The centres that are points of an outline, and those on an edge between two such points."""
    from_centre, to_centre = ((points == points.round()).all(axis=1) for points in (starts, ends))
    first = starts[from_centre].astype(np.intp)
    run = ((ends - starts) * to_centre[:, None])[from_centre].astype(np.intp)
    counts = np.gcd(run[:, 0], run[:, 1]).clip(1)
    edges, nth = _spread(counts)
    centres: NDArray[np.intp] = first[edges] + nth[:, None] * (run // counts[:, None])[edges]
    return centres


def _spread(counts: NDArray[np.intp]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Each index `counts` times, and beside it 0, 1, 2 and so on."""
    indices = np.repeat(np.arange(len(counts)), counts)
    return indices, np.arange(len(indices)) - (np.cumsum(counts) - counts)[indices]
