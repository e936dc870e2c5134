"""The units in which structures' sizes are compared across scans."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_STANDARD_SIDE = 100


def prior_spacing(shape: Sequence[int], spacing_mm: Sequence[float] | None) -> NDArray[np.float64]:
    """Return a grid's spacing in the units of the size priors.

    A 2D image has no `spacing_mm`, so it is scaled to a standard area. An axis of length 1 gets a spacing of 1, since
    the thickness of a single slice means nothing.
    """
    steps = _STANDARD_SIDE / math.sqrt(math.prod(shape)) if spacing_mm is None else spacing_mm
    return np.where(np.equal(shape, 1), 1.0, steps)
