"""Fast operations on label maps, which consist of long runs of one value and so need only each run's start."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graftseg.labels.maps import LabelMap


def distinct(values: NDArray[Any]) -> tuple[int, ...]:
    """Return the values that occur, in ascending order."""
    flat = values.ravel()
    return tuple(np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[0])).tolist())


def recode(codes: LabelMap, table: Mapping[int, int]) -> LabelMap:
    """Replace every code by its entry in `table`, in the smallest type that fits."""
    dtype = np.min_scalar_type(max(table.values()))
    if all(code == value for code, value in table.items()):
        return codes.astype(dtype, copy=False)
    starts = run_starts(codes)
    known, values = np.array(sorted(table.items())).T
    runs: LabelMap = values.astype(dtype)[np.searchsorted(known, codes.flat[starts])]
    return np.repeat(runs, np.diff(starts, append=codes.size)).reshape(codes.shape)


def run_starts(codes: LabelMap) -> NDArray[np.intp]:
    """Return the index in the flattened map at which each run starts."""
    flat = codes.ravel()
    return np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
