"""Whether predicted structures have the shapes of the source's, and outlines that the scan itself shows."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graftseg.labels.maps import Mask
from graftseg.planning.shapes import Shape, measure
from graftseg.store.priors import Prior, Spread
from graftseg.training.edges import edge_alignment
from graftseg.transforms.label_codes import EncodedLabels

_USUAL_SCATTERS, _LEAST_LEEWAY = 1.5, 0.25  # of the log of the thickness
_CONTACT_LEEWAY = 0.2  # of a structure's surface
_NEIGHBOURS_FAULT = 0.55  # the least that a lost contact leaves, since the other structure may be the wrong one
_BY_CHANCE, _ALIGNED = 0.5, 0.62
_SLICES = 4


def shape_fits(
    masks: Mapping[int, Mask], slices: Tensor, spacing: NDArray[np.float64], priors: Sequence[Prior | None]
) -> dict[int, float]:
    """From 0 to 1 for each of `masks` (slices, H, W), which are by the index of their head, and innermost last.

    A network that is consistently wrong is sure of itself, and may get sizes and places right. A wall then comes out
    too thick, or a cavity lies beside its wall, or the outlines cross even tissue.
    """
    codes = np.zeros((len(slices), *slices.shape[2:]), np.min_scalar_type(len(priors) + 1))
    for index, mask in masks.items():
        codes[mask] = index + 1
    shapes = measure(EncodedLabels.plain(codes, [True] * len(priors)), spacing.tolist())
    fits = {index: _edge_fit(mask, slices) for index, mask in masks.items()}
    gains = np.zeros((len(priors), len(priors)))  # in the share of each one's surface that lies against each other
    for index in masks:
        # Lesions vary too much for this, and the priors of earlier releases have no shapes.
        if (shape := shapes[index]) and (prior := priors[index]) and prior.is_organ and prior.log_thickness:
            fits[index] *= _thickness_fit(shape, spacing, prior.log_thickness)
            for other, (own, usual) in enumerate(zip(shape.enclosure, prior.contacts, strict=False)):
                gains[index, other] = own - usual
    losses = np.maximum(-gains, -gains.T)  # a gap in a wall shows only in the contacts of its cavity
    return {
        index: fit * _contact_fit(gains[index].max()) * max(_contact_fit(losses[index].max()), _NEIGHBOURS_FAULT)
        for index, fit in fits.items()
    }


def _edge_fit(mask: Mask, slices: Tensor) -> float:
    held = np.flatnonzero(mask.any((1, 2)))
    some = np.unique(np.quantile(held, (np.arange(_SLICES) + 0.5) / _SLICES, method="nearest")).astype(int).tolist()
    alignment = np.mean([edge_alignment(slices[z].float(), torch.from_numpy(mask[z, None]).float()) for z in some])
    return float(np.interp(alignment, (_BY_CHANCE, _ALIGNED), (0, 1)))


def _thickness_fit(shape: Shape, spacing: NDArray[np.float64], usual: Spread) -> float:
    leeway = max(_USUAL_SCATTERS * usual.scatter, _LEAST_LEEWAY)
    return math.exp(-3 * max(abs(math.log(shape.thickness(spacing, 0)) - usual.middle) - leeway, 0))


def _contact_fit(change: float) -> float:
    return math.exp(-(max(change / _CONTACT_LEEWAY - 1, 0) ** 2))
