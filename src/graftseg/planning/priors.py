"""The priors that an expert stores, from the shapes of its training labels."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from graftseg.labels.sizes import prior_spacing
from graftseg.planning.shapes import Measured, Shape, annotated_shapes
from graftseg.scans import Geometry
from graftseg.store.priors import Prior, Spread
from graftseg.transforms.slice_cache import DARK, Entry

# A few cases understate the variety of the next. These count as that many more cases, with a usual scatter.
_USUAL_SCATTER, _USUAL_WEIGHT = 0.5, 2


def measure_priors(cases: Sequence[Measured], entries: Sequence[Entry], is_2d: bool) -> list[Prior | None]:
    """For each structure. None where no case has it."""
    geometries = (case.geometry for case in cases)
    spacings = np.array([prior_spacing(g.shape, None if is_2d else g.spacing_mm) for g in geometries])
    held = np.array([[shape is not None for shape in case.shapes] for case in cases])
    centres = np.array([[s.main_corners.mean(0) if s else np.zeros(3) for s in case.shapes] for case in cases])
    places = _aligned(centres * spacings[:, None], held)
    axis = entries[0].slicing.axis
    priors: list[Prior | None] = []
    for index, has in enumerate(held.T):
        shapes = [shape for case in cases if (shape := case.shapes[index])]
        if not shapes:
            priors.append(None)
            continue
        sizes = np.log(spacings[has].prod(1) * [shape.voxels for shape in shapes])
        scatter = math.sqrt(
            (sizes.var() * len(sizes) + _USUAL_SCATTER**2 * _USUAL_WEIGHT) / (len(sizes) + _USUAL_WEIGHT)
        )
        z, y, x = (_spread(along.mean(), along.std()) for along in places[has, index].T)
        cut_z, cut_y, cut_x = np.mean([_is_cut(c.geometry, s) for c in cases if (s := c.shapes[index])], 0).round(3)
        thicknesses = np.log([s.thickness(spacing, axis) for s, spacing in zip(shapes, spacings[has], strict=True)])
        priors.append(
            Prior(
                presence=round(len(shapes) / len(annotated_shapes(cases, index)), 3),
                components=int(np.quantile([shape.components for shape in shapes], 0.9, method="inverted_cdf")),
                log_size=_spread(np.median(sizes), scatter),
                place=(z, y, x),
                is_dark=_is_dark(entries, index),
                cut=(cut_z, cut_y, cut_x),
                log_thickness=_spread(float(np.median(thicknesses)), thicknesses.std()),
                contacts=tuple(np.mean([shape.enclosure for shape in shapes], 0).round(2)),
            )
        )
    return priors


def _is_cut(geometry: Geometry, shape: Shape) -> NDArray[np.bool_]:
    start, stop = shape.corners
    return np.array(((start == 0) | (stop == geometry.shape)) & np.greater(geometry.shape, 1))


def _is_dark(entries: Sequence[Entry], index: int) -> bool:
    seen = ((entry.brightness[index], entry.darkest.numpy()) for entry in entries if index in entry.brightness)
    dark = [(own.median - own.spread < darkest + 2 * DARK).all() for own, darkest in seen]
    return sum(dark) > len(dark) / 4


def _aligned(centres: NDArray[np.float64], held: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Centres (cases, structures, 3), with each case moved to fit the mean of all, whichever structures it holds."""
    weights = held[..., None]

    def mean(values: NDArray[np.float64], axis: int) -> NDArray[np.float64]:
        return np.array((values * weights).sum(axis, keepdims=True) / weights.sum(axis, keepdims=True).clip(1))

    centres = centres - mean(centres, 1)
    for _ in range(3):
        centres = centres - mean(centres - mean(centres, 0), 1)
    return centres


def _spread(middle: float, scatter: float) -> Spread:
    return Spread(middle=round(middle, 3), scatter=round(scatter, 3))
