"""The signs of quality that `adapt` goes by, for the masks that the report shows of a scan without labels."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from graftseg.inference.result import Result
from graftseg.inference.routes import Route
from graftseg.labels.boxes import box_around
from graftseg.labels.maps import Mask
from graftseg.labels.sizes import prior_spacing
from graftseg.metrics import dice
from graftseg.networks.cache import ModelCache
from graftseg.networks.decoders import input_shape
from graftseg.report.perturbing import perturbed
from graftseg.report.steps import Routed
from graftseg.scans import Scan
from graftseg.scans.writing import CERTAIN
from graftseg.store.adaptation import QualityEstimates
from graftseg.store.records import Expert
from graftseg.training.adaptation.quality import QualityEstimator, QualityReport
from graftseg.training.pseudo_labels.candidates import Component, candidates_in, choose
from graftseg.training.pseudo_labels.predictions import CachedScanPredictor, RawPrediction
from graftseg.transforms.label_codes import EncodedLabels
from graftseg.transforms.slice_cache import SliceCache


def signs_of(route: Route, result: Result, cache: ModelCache) -> dict[str, QualityEstimates]:
    """Each structure's. `result` took this `route`, and has probabilities.

    A series is judged by its first frame, and a Swin not at all.
    """
    experts = {expert.name: expert for expert in route.owners.values() if not input_shape(expert.recipe).is_slab}
    if not experts:
        return {}
    scan = route.frames[0]
    changed = Routed(perturbed(cache), replace(route, frames=[scan]), len(route.matches)).predict(scan)
    estimates: dict[str, QualityEstimates] = {}
    for expert in experts.values():
        estimates |= _judged(scan, expert, route, result, changed, cache)
    return estimates


def _judged(
    scan: Scan, expert: Expert, route: Route, result: Result, changed: Result, cache: ModelCache
) -> dict[str, QualityEstimates]:
    structures = [s for s in expert.structures if s.name in route.owners and route.owners[s.name].name == expert.name]
    shape, preprocessing = scan.geometry.shape, expert.plan.preprocessing
    spacing = prior_spacing(shape, None if scan.is_2d else scan.geometry.spacing_mm)
    prototype_similarity = _prototype_similarity(scan, expert, cache)
    found: dict[int, QualityEstimates] = {}
    candidates: dict[int, list[Component]] = {}
    sizes: dict[int, int] = {}
    for index, structure in enumerate(structures):
        mask = result.layer(structure.name).reshape(-1, *shape)[0]
        if not (box := box_around(mask)):
            continue
        probabilities = np.divide(
            result.probability_bytes(structure.name).reshape(-1, *shape)[0][box], CERTAIN, dtype=np.float32
        )
        found[index] = QualityEstimates(
            agreement=dice(mask, changed.layer(structure.name)) / 100,
            confidence=float(probabilities[mask[box]].mean()),
            plausibility=None,
            prototype_similarity=prototype_similarity.get(structure.name),
        )
        if structure.prior:
            corner, sizes[index] = spacing * [side.start for side in box], int(mask[box].sum())
            pieces = candidates_in(mask[box], _grid(mask[box], probabilities, spacing), structure.prior)
            candidates[index] = [replace(piece, centre=piece.centre + corner) for piece in pieces]
    # Places are compared to a few of the network's pixels.
    side_px = round(preprocessing.side_px or 1)
    pixel = np.full(3, preprocessing.pixel_mm) if preprocessing.pixel_mm else prior_spacing((1, side_px, side_px), None)
    grid = _grid(np.zeros(0, bool), np.zeros(0, np.float32), pixel)
    for index, piece in choose(candidates, grid, [structure.prior for structure in structures]).items():
        # Components beside the one that fits the prior are shown too, and so count against the mask.
        found[index] = found[index].replace(plausibility=piece.fit * piece.mask.sum() / sizes[index])
    return QualityReport([found], torch.empty(0)).estimates(structures)


def _grid(mask: Mask, probabilities: NDArray[np.float32], spacing: NDArray[np.float64]) -> RawPrediction:
    """One structure, along Z, Y and X."""
    nothing = np.zeros_like(mask)
    return RawPrediction(mask, probabilities, nothing, nothing, spacing, (0, 1, 2))


def _prototype_similarity(scan: Scan, expert: Expert, cache: ModelCache) -> Mapping[str, float | None]:
    """It compares the network's features, and so comes from a pass of its own."""
    if not expert.prototypes:
        return {}
    preprocessing, heads, prototypes = (
        expert.plan.preprocessing,
        expert.heads,
        cache.tensors(expert.prototypes)["prototypes"],
    )
    with SliceCache(preprocessing, np.random.default_rng(0)) as slice_cache:
        entries = [slice_cache.add(scan, EncodedLabels.unknown(scan.geometry.shape, len(heads)))]
        judge = QualityEstimator(
            slice_cache, entries, CachedScanPredictor(expert.plan, heads, expert.parents, cache.compute)
        )
        judgement = judge.judge(cache.network(expert), iter(entries), prototypes, is_quick=True)
    return {name: estimates.prototype_similarity for name, estimates in judgement.estimates(expert.structures).items()}
