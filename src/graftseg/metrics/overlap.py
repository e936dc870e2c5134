"""Measure the overlap between two masks."""

import numpy as np

from graftseg.labels.maps import Mask


def dice(predicted: Mask, reference: Mask) -> float:
    """Return the Dice of two boolean masks of one shape, in percent. Two empty masks score 100."""
    if predicted.shape != reference.shape:
        raise ValueError(f"Masks of shapes {predicted.shape} and {reference.shape} cannot be compared.")
    total = int(np.count_nonzero(predicted)) + int(np.count_nonzero(reference))
    if total == 0:
        return 100.0
    return 200 * int(np.count_nonzero(np.logical_and(predicted, reference))) / total
