"""Distances between the surfaces of two masks, and the metrics that derive from them.

A surface voxel is a voxel of the mask with a face on the background or on the edge of the array.
Distances run between voxel centres, in the unit of the spacing, and every surface voxel weighs the same.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from graftseg.labels.boxes import box_around
from graftseg.labels.maps import Mask

# Headers hold spacing as float32, so five voxels of 0.4 mm come to slightly more than 2 mm.
_RELATIVE_ROUNDING = 1e-6

# A KD-tree answers at once close to a surface, but slows down far from it, where many voxels are about
# equally near. One far query costs about as much as this many voxels of a distance transform.
_NEAR_VOXELS = 8
_VOXELS_PER_FAR_QUERY = 500


@dataclass(frozen=True, eq=False)
class SurfaceDistances:
    """For each voxel of one surface, the distance to the nearest voxel of the other. Shapes (P,) and (R,)."""

    from_predicted: NDArray[np.float64]
    from_reference: NDArray[np.float64]

    @property
    def pooled(self) -> NDArray[np.float64]:
        """The distances of both directions together, of shape (P + R,)."""
        return np.concatenate([self.from_predicted, self.from_reference])


def surface_distances(predicted: Mask, reference: Mask, spacing: Sequence[float]) -> SurfaceDistances:
    """Measure the distances between two masks of one shape, neither of them empty. `spacing` has an entry per axis."""
    box = box_around(predicted | reference)
    predicted_surface, reference_surface = _surface(predicted[box]), _surface(reference[box])
    return SurfaceDistances(
        from_predicted=_distances(predicted_surface, reference_surface, spacing),
        from_reference=_distances(reference_surface, predicted_surface, spacing),
    )


def hd95(distances: SurfaceDistances) -> float:
    """Return the larger of the two directions' 95th percentiles, each interpolated linearly."""
    directions = (distances.from_predicted, distances.from_reference)
    return max(float(np.percentile(direction, 95)) for direction in directions)


def asd(distances: SurfaceDistances) -> float:
    """Return the average symmetric surface distance, which is one mean over the voxels of both surfaces."""
    return float(distances.pooled.mean())


def surface_dice(distances: SurfaceDistances, tolerance: float) -> float:
    """Return the percentage of both surfaces' voxels that lie within `tolerance` of the other surface."""
    return 100 * float(np.mean(distances.pooled <= tolerance * (1 + _RELATIVE_ROUNDING)))


def _surface(mask: Mask) -> Mask:
    interior = mask.copy()
    for axis in range(mask.ndim):
        kept, neighbours = np.moveaxis(interior, axis, 0), np.moveaxis(mask, axis, 0)
        kept[1:] &= neighbours[:-1]
        kept[:-1] &= neighbours[1:]
        kept[0] = kept[-1] = False
    return mask ^ interior


def _voxels(mask: Mask) -> NDArray[np.intp]:
    """Return the (N, axes) indices of the set voxels, like `np.argwhere` but much faster on a sparse volume."""
    return np.column_stack(np.unravel_index(np.flatnonzero(mask), mask.shape))


def _distances(source: Mask, target: Mask, spacing: Sequence[float]) -> NDArray[np.float64]:
    """Return the exact distance from each of the N voxels of `source` to the nearest voxel of `target`."""
    # SciPy is imported late, so that commands which measure no surface do not wait for it to load.
    from scipy.ndimage import distance_transform_edt
    from scipy.spatial import KDTree

    step = np.asarray(spacing, dtype=np.float64)
    voxels = _voxels(source)
    tree = KDTree(_voxels(target) * step, balanced_tree=False)
    distances = np.asarray(tree.query(voxels * step, distance_upper_bound=_NEAR_VOXELS * min(spacing))[0])

    is_far = np.isinf(distances)
    far = voxels[is_far]
    if len(far) * _VOXELS_PER_FAR_QUERY <= target.size:
        distances[is_far] = tree.query(far * step)[0]
    else:
        nearest = distance_transform_edt(~target, step, return_distances=False, return_indices=True)
        distances[is_far] = np.linalg.norm((nearest[:, *far.T].T - far) * step, axis=1)
    return distances
