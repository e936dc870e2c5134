"""Connected components."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def connected_components(mask: NDArray[np.bool_]) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """A mask's connected pieces, numbered from 1, and the voxels in each. Corners connect."""
    from scipy import ndimage

    numbered, _ = ndimage.label(mask, np.ones((3, 3, 3), bool))
    return numbered, np.bincount(numbered[mask])[1:]
