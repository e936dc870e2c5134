"""Exact t-SNE (van der Maaten and Hinton, 2008). For a few hundred points it needs no tree and no library."""

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

Matrix = NDArray[np.floating]

_PERPLEXITY = 30.0
_STEPS, _EARLY_STEPS, _EXAGGERATION = 400, 100, 8.0
_BISECTIONS = 24


def tsne(features: Matrix) -> Matrix:
    """(points, width) to places (points, 2), centred within 0 to 1. The same features give the same places."""
    count, affinities = len(features), _affinities(features)
    places = 1e-2 * np.random.default_rng(0).standard_normal((count, 2), np.float32)
    velocity, rate = np.zeros_like(places), count / _EXAGGERATION
    for step in range(_STEPS):
        pull, momentum = (_EXAGGERATION, 0.5) if step < _EARLY_STEPS else (1.0, 0.85)
        x, y = places.T.copy()
        kernel = 1 / (1 + np.square(x[:, None] - x) + np.square(y[:, None] - y))
        np.fill_diagonal(kernel, 0)
        forces = (pull * affinities - kernel / kernel.sum()) * kernel
        velocity = momentum * velocity - rate * (forces.sum(1, keepdims=True) * places - forces @ places)
        places += velocity
    low, high = places.min(0), places.max(0)
    scaled: Matrix = 0.5 + (places - (low + high) / 2) / max((high - low).max(), 1e-12)
    return scaled


def _affinities(features: Matrix) -> Matrix:
    """Symmetric, and summing to 1. Each point's Gaussian is as wide as gives it `_PERPLEXITY` neighbours."""
    count = len(features)
    others = ~np.eye(count, dtype=bool)
    distances = cdist(features, features, "sqeuclidean")[others].reshape(count, -1)
    distances = (distances - distances.min(1, keepdims=True)) / (distances.mean() or 1)
    wanted, sharpness = np.log(max(min(_PERPLEXITY, count / 4), 1)), np.zeros((count, 1))
    for stride in 12 / 2 ** np.arange(1, _BISECTIONS):  # of the log of 1 / (2 sigma ** 2)
        probabilities = np.exp(-distances * np.exp(sharpness))
        probabilities /= probabilities.sum(1, keepdims=True)
        entropy = -(probabilities * np.log(probabilities + 1e-12)).sum(1, keepdims=True)
        sharpness += np.where(entropy > wanted, stride, -stride)
    joint = np.zeros((count, count), np.float32)
    joint[others] = probabilities.ravel() / (2 * count)
    return joint + joint.T
