"""Find the connected components of a mask."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def connected_components(mask: NDArray[np.bool_]) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """Return a mask's connected components, numbered from 1, and the voxel count of each. Connectivity is 26."""
    from scipy import ndimage

    numbered, _ = ndimage.label(mask, np.ones((3, 3, 3), bool))
    return numbered, np.bincount(numbered[mask])[1:]
