"""Surface metrics against brute force and against two other libraries."""

import numpy as np
import pytest
import surface_distance
from scipy import ndimage
from scipy.spatial.distance import cdist

from graftseg.labels.maps import Mask
from graftseg.metrics import Score, score, surface

Spacing = tuple[float, float, float]

GRIDS = pytest.mark.parametrize(
    ("shape", "spacing"),
    [((48, 48, 48), (1.0, 1.0, 1.0)), ((20, 64, 56), (3.0, 0.9, 1.1)), ((1, 96, 80), (1.0, 0.7, 0.9))],
    ids=["isotropic", "thick slices", "one slice"],
)
SEEDS = pytest.mark.parametrize("seed", range(3))


def lumpy_pair(shape: tuple[int, int, int], spacing: Spacing, seed: int) -> tuple[Mask, Mask]:
    """Return two balls of about 18 mm radius, each dented by its own smooth noise of about 2 mm."""
    rng = np.random.default_rng(seed)
    offsets_mm = (np.moveaxis(np.indices(shape), 0, -1) - (np.array(shape) - 1) / 2) * spacing
    noises = [ndimage.gaussian_filter(rng.normal(size=shape), 5 / np.array(spacing)) for _ in range(2)]
    first, second = (np.linalg.norm(offsets_mm, axis=-1) < 18 + 2 * noise / noise.std() for noise in noises)
    return first, second


def surface_metrics(result: Score) -> tuple[float | None, ...]:
    return result.hd95, result.asd, result.surface_dice


@pytest.mark.parametrize("query_cost", [0, 10**9], ids=["tree", "distance transform"])
@pytest.mark.parametrize("shape", [(70,), (30, 40), (9, 12, 30)])
def test_either_search_finds_the_exact_distances(
    shape: tuple[int, ...], query_cost: int, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(surface, "_VOXELS_PER_FAR_QUERY", query_cost)
    predicted, reference = np.random.default_rng(0).random((2, *shape)) < 0.8
    predicted[..., :2] = reference[..., :2] = reference[..., 10:] = False
    spacing = (2.5, 0.7, 1.1)[: len(shape)]
    points = [np.argwhere(mask & ~ndimage.binary_erosion(mask)) * spacing for mask in (predicted, reference)]
    pairs = cdist(*points)

    distances = surface.surface_distances(predicted, reference, spacing)

    np.testing.assert_allclose(distances.from_predicted, pairs.min(axis=1), atol=1e-9)
    np.testing.assert_allclose(distances.from_reference, pairs.min(axis=0), atol=1e-9)


@GRIDS
@SEEDS
@pytest.mark.filterwarnings("ignore:::monai")
def test_scores_equal_monais(shape: tuple[int, int, int], spacing: Spacing, seed: int, monkeypatch) -> None:
    import torch

    # One of MONAI's networks is declared with this decorator, which torch no longer has. Its metrics do not use it.
    monkeypatch.setattr(torch.jit, "interface", lambda cls: cls, raising=False)
    from monai import metrics as monai

    masks = lumpy_pair(shape, spacing, seed)
    batches = [torch.from_numpy(mask.squeeze())[None, None] for mask in masks]
    options = {"include_background": True, "spacing": spacing[-masks[0].squeeze().ndim :]}
    expected = (
        monai.compute_hausdorff_distance(*batches, percentile=95, **options).item(),
        monai.compute_average_surface_distance(*batches, symmetric=True, **options).item(),
        100 * monai.compute_surface_dice(*batches, class_thresholds=[2.0], **options).item(),
    )

    result = score("a", "ball", *masks, spacing)

    assert surface_metrics(result) == pytest.approx(expected, rel=1e-5)
    assert result.dice == pytest.approx(100 * monai.compute_dice(*batches).item(), rel=1e-5)


@GRIDS
@SEEDS
@pytest.mark.filterwarnings("ignore::DeprecationWarning:surface_distance")
def test_scores_are_near_the_area_weighted_ones(shape: tuple[int, int, int], spacing: Spacing, seed: int) -> None:
    masks = lumpy_pair(shape, spacing, seed)
    predicted, reference = (mask.squeeze() for mask in masks)
    theirs = surface_distance.compute_surface_distances(reference, predicted, spacing[-reference.ndim :])

    result = score("a", "ball", *masks, spacing)

    assert result.hd95 == pytest.approx(surface_distance.compute_robust_hausdorff(theirs, 95), abs=0.5)
    their_asd = np.mean(surface_distance.compute_average_surface_distance(theirs))
    assert result.asd == pytest.approx(their_asd, abs=0.4)
    their_surface_dice = 100 * surface_distance.compute_surface_dice_at_tolerance(theirs, 2.0)
    assert result.surface_dice == pytest.approx(their_surface_dice, abs=10)
