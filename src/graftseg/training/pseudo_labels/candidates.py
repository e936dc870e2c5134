"""Which of the pieces that were drawn is the structure: that whose size and place, among the others, fit its prior."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from graftseg.labels.boxes import Box, boxes
from graftseg.labels.components import connected_components
from graftseg.labels.maps import Mask
from graftseg.planning.shapes import SPECK
from graftseg.store.priors import Prior
from graftseg.training.pseudo_labels.predictions import RawPrediction

_CANDIDATES = 4
_USUAL_SCATTERS = 1.5  # within which a size or a place is as good as any
_PLACE_SLACK_PX = 8


@dataclass(frozen=True)
class Component:
    """`mask` fills `box`. `centre` is along Z, Y and X, `probability` is the mean, and `fit` runs from 0 to 1."""

    box: Box
    mask: Mask
    centre: NDArray[np.float64]
    probability: float
    fit: float


def choose(
    candidates: Mapping[int, Sequence[Component]], proposal: RawPrediction, priors: Sequence[Prior | None]
) -> dict[int, Component]:
    """One for each structure's index that has any."""
    rivals = [
        (index, piece, prior)
        for index, found in candidates.items()
        if (prior := priors[index]) and prior.is_single
        for piece in found
    ]
    chosen = {index: found[0] for index, found in candidates.items() if found}
    if not rivals:
        return chosen
    # Each candidate says where the body lies. The one that most structures can agree with is right.
    origins = np.array([piece.centre - [along.middle for along in prior.place] for _, piece, prior in rivals])
    scatters = np.array([[along.scatter for along in prior.place] for *_, prior in rivals])
    variances = 2 * scatters**2 + (_PLACE_SLACK_PX * proposal.spacing[1:].mean()) ** 2
    distances = ((origins[:, None] - origins) ** 2 / variances).sum(2)
    fits = [piece.fit for _, piece, _ in rivals] / (1 + (distances - _USUAL_SCATTERS).clip(0) / 3) ** 2
    weights, owners = fits * [piece.probability for _, piece, _ in rivals], np.array([index for index, *_ in rivals])
    best = np.argmax(np.sum([weights[:, owners == index].max(1) for index in np.unique(owners)], 0))
    for place in np.argsort(weights[best]):
        chosen[owners[place].item()] = replace(rivals[place][1], fit=float(fits[best, place]))
    return chosen


def candidates_in(mask: Mask, proposal: RawPrediction, prior: Prior | None) -> list[Component]:
    """The pieces that could be the structure, largest first. One that may lie scattered is taken whole."""
    if not mask.any():
        return []
    numbered, groups = mask.view(np.uint8), [np.array([1])]
    if prior and (prior.is_single or prior.is_organ):
        numbered, sizes = connected_components(mask)
        largest = np.argsort(-sizes, kind="stable") + 1
        several = largest[: min(prior.components, (sizes >= SPECK * sizes.max()).sum())]
        groups = list(largest[:_CANDIDATES, None]) if prior.is_single else [several]
    found = []
    for group, box in zip(groups, boxes(numbered, groups), strict=True):
        assert box
        inside = np.isin(numbered[box], group, kind="sort")
        centre = np.empty(3)
        centre[list(proposal.axes)] = np.array([side.start + side.stop for side in box]) / 2 * proposal.spacing
        fit = _size_fit(inside.sum() * proposal.spacing.prod(), prior)
        found.append(Component(box, inside, centre, float(proposal.probability[box][inside].mean()), fit))
    return found


def _size_fit(size: float, prior: Prior | None) -> float:
    if prior is None:
        return 1.0
    return math.exp(
        -1.5 * max(abs(math.log(size) - prior.log_size.middle) - _USUAL_SCATTERS * prior.log_size.scatter, 0)
    )
