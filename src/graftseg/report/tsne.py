"""Exact t-SNE (van der Maaten and Hinton, 2008). For a few hundred points it needs no tree and no library."""

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

Matrix = NDArray[np.floating]

_PERPLEXITY = 30.0
_STEPS, _EARLY_STEPS, _EXAGGERATION = 400, 100, 8.0
_BISECTIONS = 24


def tsne(features: Matrix) -> Matrix:
    """Embed features (points, width) in the plane (points, 2), centred within 0 to 1. The result is deterministic."""
    count, affinities = len(features), _affinities(features)
    points: Matrix = 1e-2 * np.random.default_rng(0).standard_normal((count, 2), np.float32)
    velocity, rate = np.zeros_like(points), count / _EXAGGERATION
    for step in range(_STEPS):
        exaggeration, momentum = (_EXAGGERATION, 0.5) if step < _EARLY_STEPS else (1.0, 0.85)
        x, y = points.T.copy()
        kernel = 1 / (1 + np.square(x[:, None] - x) + np.square(y[:, None] - y))
        np.fill_diagonal(kernel, 0)
        forces = (exaggeration * affinities - kernel / kernel.sum()) * kernel
        velocity = momentum * velocity - rate * (forces.sum(1, keepdims=True) * points - forces @ points)
        points += velocity
    low, high = points.min(0), points.max(0)
    scaled: Matrix = 0.5 + (points - (low + high) / 2) / max(float((high - low).max()), 1e-12)
    return scaled


def _affinities(features: Matrix) -> Matrix:
    """Return the symmetric joint probabilities. A binary search sets each point's Gaussian to the perplexity."""
    count = len(features)
    others = ~np.eye(count, dtype=bool)
    distances = cdist(features, features, "sqeuclidean")[others].reshape(count, -1)
    distances = (distances - distances.min(1, keepdims=True)) / (distances.mean() or 1)
    wanted, log_precision = np.log(max(min(_PERPLEXITY, count / 4), 1)), np.zeros((count, 1))
    for stride in 12 / 2 ** np.arange(1, _BISECTIONS):  # The precision is 1 / (2 sigma ** 2).
        probabilities = np.exp(-distances * np.exp(log_precision))
        probabilities /= probabilities.sum(1, keepdims=True)
        entropy = -(probabilities * np.log(probabilities + 1e-12)).sum(1, keepdims=True)
        log_precision += np.where(entropy > wanted, stride, -stride)
    joint = np.zeros((count, count), np.float32)
    joint[others] = probabilities.ravel() / (2 * count)
    return joint + joint.T
