"""The quality estimates of `adapt`, computed for the masks that the report shows of an unlabelled scan."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from graftseg.inference.predictor import Predictor
from graftseg.inference.result import Result
from graftseg.inference.router import Route
from graftseg.labels.boxes import box_around
from graftseg.labels.sizes import prior_spacing
from graftseg.metrics import dice
from graftseg.networks.cache import ModelCache
from graftseg.networks.decoders import input_shape
from graftseg.report.perturbation import perturbed_cache
from graftseg.scans import Scan
from graftseg.scans.writing import PROBABILITY_SCALE
from graftseg.store.adaptation import QualityEstimates
from graftseg.store.records import Expert
from graftseg.training.adaptation.quality import QualityEstimator, QualityReport
from graftseg.training.pseudo_labels.candidates import Component, find_candidates, select_components
from graftseg.training.pseudo_labels.predictions import CachedScanPredictor, RawPrediction
from graftseg.transforms.label_codes import EncodedLabels
from graftseg.transforms.slice_cache import SliceCache


def estimate_quality(route: Route, result: Result, cache: ModelCache) -> dict[str, QualityEstimates]:
    """Return each structure's quality estimates, for a `result` that took this `route` and has probabilities.

    Only the first frame of a series is used. The structures of a 3D network get no estimates.
    """
    experts = {expert.name: expert for expert in route.owners.values() if not input_shape(expert.recipe).is_slab}
    if not experts:
        return {}
    scan = route.frames[0]
    perturbed = Predictor(perturbed_cache(cache)).predict(scan, replace(route, frames=[scan]))
    estimates: dict[str, QualityEstimates] = {}
    for expert in experts.values():
        estimates |= _expert_estimates(expert, route, result, perturbed, cache)
    return estimates


def _expert_estimates(
    expert: Expert, route: Route, result: Result, perturbed: Result, cache: ModelCache
) -> dict[str, QualityEstimates]:
    """Return the estimates for the structures that this expert segmented."""
    structures = [s for s in expert.structures if s.name in route.owners and route.owners[s.name].name == expert.name]
    scan, preprocessing = route.frames[0], expert.plan.preprocessing
    shape = scan.geometry.shape
    spacing = prior_spacing(shape, None if scan.is_2d else scan.geometry.spacing_mm)
    similarities = _prototype_similarities(scan, expert, cache)
    found: dict[int, QualityEstimates] = {}
    candidates: dict[int, list[Component]] = {}
    sizes: dict[int, int] = {}
    for index, structure in enumerate(structures):
        mask = result.layer(structure.name).reshape(-1, *shape)[0]
        if not (box := box_around(mask)):
            continue
        levels = result.probability_bytes(structure.name).reshape(-1, *shape)[0][box]
        probabilities = np.divide(levels, PROBABILITY_SCALE, dtype=np.float32)
        found[index] = QualityEstimates(
            agreement=dice(mask, perturbed.layer(structure.name)) / 100,
            confidence=float(probabilities[mask[box]].mean()),
            plausibility=None,
            prototype_similarity=similarities.get(structure.name),
        )
        if structure.prior:
            corner, sizes[index] = spacing * [side.start for side in box], int(mask[box].sum())
            components = find_candidates(mask[box], _raw_prediction(probabilities, spacing), structure.prior)
            candidates[index] = [replace(component, centre=component.centre + corner) for component in components]
    # Positions are compared to within a few of the network's pixels.
    side_px = round(preprocessing.side_px or 1)
    pixel = np.full(3, preprocessing.pixel_mm) if preprocessing.pixel_mm else prior_spacing((1, side_px, side_px), None)
    grid = _raw_prediction(np.zeros(0, np.float32), pixel)
    for index, component in select_components(candidates, grid, [structure.prior for structure in structures]).items():
        # The other connected components are shown too, so they lower the mask's plausibility.
        found[index] = found[index].replace(plausibility=component.fit * component.mask.sum() / sizes[index])
    return QualityReport([found], torch.empty(0)).estimates(structures)


def _raw_prediction(probabilities: NDArray[np.float32], spacing: NDArray[np.float64]) -> RawPrediction:
    """Wrap one structure's probabilities (Z, Y, X) for the choice of its component, which reads no other map."""
    unused = np.zeros(0, bool)
    return RawPrediction(unused, probabilities, unused, unused, spacing, (0, 1, 2))


def _prototype_similarities(scan: Scan, expert: Expert, cache: ModelCache) -> Mapping[str, float | None]:
    """Return each structure's prototype similarity. It compares the network's features, and so takes another pass."""
    if not expert.prototypes:
        return {}
    prototypes = cache.tensors(expert.prototypes)["prototypes"]
    predictor = CachedScanPredictor(expert.plan, expert.heads, expert.parents, cache.compute)
    with SliceCache(expert.plan.preprocessing, np.random.default_rng(0)) as slice_cache:
        entries = [slice_cache.add(scan, EncodedLabels.unknown(scan.geometry.shape, len(expert.heads)))]
        estimator = QualityEstimator(slice_cache, entries, predictor)
        report = estimator.estimate(cache.network(expert), iter(entries), prototypes, is_quick=True)
    return {name: estimates.prototype_similarity for name, estimates in report.estimates(expert.structures).items()}
