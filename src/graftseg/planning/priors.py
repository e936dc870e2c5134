"""Measuring the anatomical priors that an expert stores, from the shapes of its training labels."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from graftseg.labels.sizes import prior_spacing
from graftseg.planning.shapes import Measured, Shape, annotated_shapes
from graftseg.scans import Geometry
from graftseg.store.priors import Prior, Spread
from graftseg.transforms.slice_cache import DARK, Entry

# A few cases understate how much sizes vary. So their scatter is shrunk towards a usual one, which counts as two cases.
_USUAL_SCATTER, _USUAL_WEIGHT = 0.5, 2


def measure_priors(cases: Sequence[Measured], entries: Sequence[Entry], is_2d: bool) -> list[Prior | None]:
    """Return each structure's prior, or None if no case has the structure."""
    geometries = (case.geometry for case in cases)
    spacings = np.array([prior_spacing(each.shape, None if is_2d else each.spacing_mm) for each in geometries])
    present = np.array([[shape is not None for shape in case.shapes] for case in cases])
    centres = np.array([[s.main_corners.mean(0) if s else np.zeros(3) for s in case.shapes] for case in cases])
    positions, axis = _aligned(centres * spacings[:, None], present), entries[0].slicing.axis

    def prior(index: int, has: NDArray[np.bool_]) -> Prior:
        shapes = [shape for case in cases if (shape := case.shapes[index])]
        sizes = np.log(spacings[has].prod(1) * [shape.voxels for shape in shapes])
        variance = (sizes.var() * len(sizes) + _USUAL_SCATTER**2 * _USUAL_WEIGHT) / (len(sizes) + _USUAL_WEIGHT)
        truncated = [_is_truncated(case.geometry, shape) for case in cases if (shape := case.shapes[index])]
        thicknesses = np.log([s.thickness(spacing, axis) for s, spacing in zip(shapes, spacings[has], strict=True)])
        z, y, x = (_spread(along.mean(), along.std()) for along in positions[has, index].T)
        return Prior(
            presence=round(len(shapes) / len(annotated_shapes(cases, index)), 3),
            components=int(np.quantile([shape.components for shape in shapes], 0.9, method="inverted_cdf")),
            log_size=_spread(np.median(sizes), math.sqrt(variance)),
            position=(z, y, x),
            is_dark=_is_dark(entries, index),
            cut=tuple(np.mean(truncated, 0).round(3)),
            log_thickness=_spread(float(np.median(thicknesses)), thicknesses.std()),
            contacts=tuple(np.mean([shape.enclosure for shape in shapes], 0).round(2)),
        )

    return [prior(index, has) if has.any() else None for index, has in enumerate(present.T)]


def _is_truncated(geometry: Geometry, shape: Shape) -> NDArray[np.bool_]:
    """Return, along Z, Y and X, whether the structure reaches the edge of the scan."""
    start, stop = shape.corners
    return np.array(((start == 0) | (stop == geometry.shape)) & np.greater(geometry.shape, 1))


def _is_dark(entries: Sequence[Entry], index: int) -> bool:
    """Return whether the structure is about as dark as the background in over a quarter of its cases."""
    seen = ((entry.brightness[index], entry.darkest.numpy()) for entry in entries if index in entry.brightness)
    dark = [(own.median - own.spread < darkest + 2 * DARK).all() for own, darkest in seen]
    return sum(dark) > len(dark) / 4


def _aligned(centres: NDArray[np.float64], present: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Translate each case's centres (cases, structures, 3) to fit the mean of all, by the structures that it has."""
    weights = present[..., None]

    def mean(values: NDArray[np.float64], axis: int) -> NDArray[np.float64]:
        return np.array((values * weights).sum(axis, keepdims=True) / weights.sum(axis, keepdims=True).clip(1))

    centres = centres - mean(centres, 1)
    for _ in range(3):
        centres = centres - mean(centres - mean(centres, 0), 1)
    return centres


def _spread(middle: float, scatter: float) -> Spread:
    return Spread(middle=round(middle, 3), scatter=round(scatter, 3))
