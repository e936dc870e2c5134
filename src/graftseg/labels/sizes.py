"""The units in which structures' sizes are compared across scans."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_PICTURE_SIDE = 100


def prior_spacing(shape: Sequence[int], spacing_mm: Sequence[float] | None) -> NDArray[np.float64]:
    """A grid's steps in a prior's lengths. A picture has no `spacing_mm`, and a lone slice's thickness says nothing."""
    steps = _PICTURE_SIDE / math.sqrt(math.prod(shape)) if spacing_mm is None else spacing_mm
    return np.where(np.equal(shape, 1), 1.0, steps)
