"""Select, for each structure, the connected component whose size and position best match its prior."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from graftseg.config.adaptation import DEFAULT_FILTERING, FilteringSettings
from graftseg.labels.boxes import Box, boxes
from graftseg.labels.components import connected_components
from graftseg.labels.maps import Mask
from graftseg.planning.shapes import MIN_COMPONENT_SHARE
from graftseg.store.priors import Prior
from graftseg.training.pseudo_labels.predictions import RawPrediction


@dataclass(frozen=True)
class Component:
    """A connected component that may be a structure, or all those of a structure that can have several.

    `mask` fills `box`, `centre` is along Z, Y and X, and `probability` is the mean within the mask. `fit` says, from
    0 to 1, how well the component matches the prior.
    """

    box: Box
    mask: Mask
    centre: NDArray[np.float64]
    probability: float
    fit: float

    def mask_in(self, prediction: RawPrediction) -> Mask:
        """Return the mask on the whole grid of the prediction."""
        mask = np.zeros(prediction.probability.shape, bool)
        mask[self.box] = self.mask
        return mask


def find_candidates(
    mask: Mask, prediction: RawPrediction, prior: Prior | None, settings: FilteringSettings = DEFAULT_FILTERING
) -> list[Component]:
    """Return the connected components that could be the structure, largest first.

    A structure that can have several components, such as a lesion, has one candidate that holds them all.
    """
    if not mask.any():
        return []
    numbered, groups = mask.view(np.uint8), [np.array([1])]
    if prior and (prior.is_single or prior.is_organ):
        numbered, sizes = connected_components(mask)
        largest = np.argsort(-sizes, kind="stable") + 1
        several = largest[: min(prior.components, (sizes >= MIN_COMPONENT_SHARE * sizes.max()).sum())]
        groups = list(largest[: settings.candidates, None]) if prior.is_single else [several]
    candidates = []
    for group, box in zip(groups, boxes(numbered, groups), strict=True):
        assert box
        inside = np.isin(numbered[box], group, kind="sort")
        centre = np.empty(3)
        centre[list(prediction.axes)] = np.array([side.start + side.stop for side in box]) / 2 * prediction.spacing
        fit = _size_fit(inside.sum() * prediction.spacing.prod(), prior, settings.prior_tolerance_sd) if prior else 1.0
        candidates.append(Component(box, inside, centre, float(prediction.probability[box][inside].mean()), fit))
    return candidates


def select_components(
    candidates: Mapping[int, Sequence[Component]],
    prediction: RawPrediction,
    priors: Sequence[Prior | None],
    settings: FilteringSettings = DEFAULT_FILTERING,
) -> dict[int, Component]:
    """Select one component for each structure that has candidates. Its `fit` then covers its position too."""
    selected = {index: components[0] for index, components in candidates.items() if components}
    organs = [
        (index, component, prior.position)
        for index in selected
        if (prior := priors[index]) and prior.is_single
        for component in candidates[index]
    ]
    if not organs:
        return selected
    indices, components, positions = zip(*organs, strict=True)
    means = np.array([[along.middle for along in position] for position in positions])
    deviations = np.array([[along.scatter for along in position] for position in positions])
    # Each candidate implies an origin of the body. Take the origin that the most structures agree with.
    origins = [each.centre for each in components] - means
    variances = 2 * deviations**2 + (settings.position_slack_px * prediction.spacing[1:].mean()) ** 2
    distances = ((origins[:, None] - origins) ** 2 / variances).sum(2)
    fits = [each.fit for each in components] / (1 + (distances - settings.prior_tolerance_sd).clip(0) / 3) ** 2
    weights = fits * [each.probability for each in components]
    best = np.argmax(np.sum([weights[:, np.equal(indices, index)].max(1) for index in np.unique(indices)], 0))
    for number in np.argsort(weights[best]):  # a structure's best candidate comes last, and stays
        selected[indices[number]] = replace(components[number], fit=float(fits[best, number]))
    return selected


def _size_fit(size: float, prior: Prior, tolerance_sd: float) -> float:
    excess = abs(math.log(size) - prior.log_size.middle) - tolerance_sd * prior.log_size.scatter
    return math.exp(-1.5 * max(excess, 0))
