"""Score whether predicted structures have the shapes of their priors, and outlines that follow the scan's edges."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graftseg.config.adaptation import QualitySettings
from graftseg.labels.maps import Mask
from graftseg.planning.shapes import measure
from graftseg.store.priors import Prior, Spread
from graftseg.training.edges import edge_alignment
from graftseg.transforms.label_codes import EncodedLabels

_LOST_CONTACT_FIT = 0.55  # the least fit after a lost contact, since the neighbour may be the wrong structure
_EDGE_QUANTILES = (0.125, 0.375, 0.625, 0.875)  # of a structure's slices


def shape_fits(
    masks: Mapping[int, Mask],
    slices: Tensor,
    spacing: NDArray[np.float64],
    priors: Sequence[Prior | None],
    settings: QualitySettings,
) -> dict[int, float]:
    """Return a fit from 0 to 1 for each of the `masks` (slices, H, W), which are keyed by head, innermost last.

    A network that is consistently wrong is confident, and may get sizes and positions right. But a wall then comes out
    too thick, or a cavity lies beside its wall, or the outlines cross uniform tissue.
    """
    codes = np.zeros((len(slices), *slices.shape[2:]), np.min_scalar_type(len(priors) + 1))
    for index, mask in masks.items():
        codes[mask] = index + 1
    shapes = measure(EncodedLabels.plain(codes, [True] * len(priors)), spacing.tolist())
    fits = {index: _edge_fit(mask, slices, settings.edge_alignment) for index, mask in masks.items()}
    gains = np.zeros((len(priors), len(priors)))  # in the share of one structure's surface that touches another
    for index in masks:
        # Lesions vary too much for this, and the priors of earlier releases have no shapes.
        if (shape := shapes[index]) and (prior := priors[index]) and prior.is_organ and prior.log_thickness:
            fits[index] *= _thickness_fit(shape.thickness(spacing, 0), prior.log_thickness, settings)
            for other, (own, usual) in enumerate(zip(shape.enclosure, prior.contacts, strict=False)):
                gains[index, other] = own - usual
    gains /= settings.contact_tolerance
    losses = np.maximum(-gains, -gains.T)  # a gap in a wall shows only in the contacts of its cavity
    return {
        index: fit * _contact_fit(gains[index].max()) * max(_contact_fit(losses[index].max()), _LOST_CONTACT_FIT)
        for index, fit in fits.items()
    }


def _edge_fit(mask: Mask, slices: Tensor, perfect: float) -> float:
    occupied = np.flatnonzero(mask.any((1, 2)))
    some = np.unique(np.quantile(occupied, _EDGE_QUANTILES, method="nearest")).astype(int).tolist()
    alignment = np.mean([edge_alignment(slices[z].float(), torch.from_numpy(mask[z, None]).float()) for z in some])
    return float(np.interp(alignment, (0.5, perfect), (0, 1)))  # a random outline has 0.5


def _thickness_fit(thickness: float, log_usual: Spread, settings: QualitySettings) -> float:
    tolerance = max(settings.thickness_tolerance_sd * log_usual.scatter, 0.25)
    return math.exp(-3 * max(abs(math.log(thickness) - log_usual.middle) - tolerance, 0))


def _contact_fit(tolerances: float) -> float:
    return math.exp(-(max(tolerances - 1, 0) ** 2))
