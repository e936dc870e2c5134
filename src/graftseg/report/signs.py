"""The signs of quality that `adapt` goes by, for the masks that the report shows of a scan without labels."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from graftseg.inference.predictor import Route
from graftseg.inference.result import Result
from graftseg.labels.boxes import box_around
from graftseg.labels.maps import Mask
from graftseg.metrics import dice
from graftseg.networks.cache import Library
from graftseg.postprocessing.plausibility import prior_spacing
from graftseg.report.perturbing import perturbed
from graftseg.report.steps import Routed
from graftseg.scans import Scan
from graftseg.scans.writing import CERTAIN
from graftseg.store.records import Expert
from graftseg.store.signs import Signs
from graftseg.training.adaptation.quality import Judge, Judgement
from graftseg.training.pseudo_labels.candidates import Piece, candidates_in, choose
from graftseg.training.pseudo_labels.predictions import Proposal, Proposer
from graftseg.transforms.label_codes import Coded
from graftseg.transforms.slice_cache import SliceCache


def signs_of(route: Route, result: Result, library: Library) -> dict[str, Signs]:
    """Each structure's. `result` took this `route`, and has probabilities.

    A series is judged by its first frame, and a Swin not at all.
    """
    experts = {expert.name: expert for expert in route.owners.values() if not expert.recipe.draws_slabs}
    if not experts:
        return {}
    scan = route.frames[0]
    changed = Routed(perturbed(library), replace(route, frames=[scan]), len(route.matches)).predict(scan)
    signs: dict[str, Signs] = {}
    for expert in experts.values():
        signs |= _judged(scan, expert, route, result, changed, library)
    return signs


def _judged(
    scan: Scan, expert: Expert, route: Route, result: Result, changed: Result, library: Library
) -> dict[str, Signs]:
    structures = [s for s in expert.structures if s.name in route.owners and route.owners[s.name].name == expert.name]
    shape, view = scan.geometry.shape, expert.plan.view
    spacing = prior_spacing(shape, None if scan.is_picture else scan.geometry.spacing_mm)
    likeness = _likeness(scan, expert, library)
    found: dict[int, Signs] = {}
    candidates: dict[int, list[Piece]] = {}
    sizes: dict[int, int] = {}
    for index, structure in enumerate(structures):
        mask = result.layer(structure.name).reshape(-1, *shape)[0]
        if not (box := box_around(mask)):
            continue
        chances = np.divide(result.chances(structure.name).reshape(-1, *shape)[0][box], CERTAIN, dtype=np.float32)
        found[index] = Signs(
            agreement=dice(mask, changed.layer(structure.name)) / 100,
            confidence=float(chances[mask[box]].mean()),
            plausibility=None,
            likeness=likeness.get(structure.name),
        )
        if structure.prior:
            corner, sizes[index] = spacing * [side.start for side in box], int(mask[box].sum())
            pieces = candidates_in(mask[box], _grid(mask[box], chances, spacing), structure.prior)
            candidates[index] = [replace(piece, centre=piece.centre + corner) for piece in pieces]
    # Places are compared to a few of the network's pixels.
    side_px = round(view.side_px or 1)
    pixel = np.full(3, view.pixel_mm) if view.pixel_mm else prior_spacing((1, side_px, side_px), None)
    grid = _grid(np.zeros(0, bool), np.zeros(0, np.float32), pixel)
    for index, piece in choose(candidates, grid, [structure.prior for structure in structures]).items():
        # Components beside the one that fits the prior are shown too, and so count against the mask.
        found[index] = found[index].model_copy(update={"plausibility": piece.fit * piece.mask.sum() / sizes[index]})
    return Judgement([found], torch.empty(0)).signs(structures)


def _grid(mask: Mask, chances: NDArray[np.float32], spacing: NDArray[np.float64]) -> Proposal:
    """One structure, along Z, Y and X."""
    nothing = np.zeros_like(mask)
    return Proposal(mask, chances, nothing, nothing, spacing, (0, 1, 2))


def _likeness(scan: Scan, expert: Expert, library: Library) -> Mapping[str, float | None]:
    """It compares the network's features, and so comes from a pass of its own."""
    if not expert.prototypes:
        return {}
    view, heads, prototypes = expert.plan.view, expert.heads, library.tensors(expert.prototypes)["prototypes"]
    with SliceCache(view, np.random.default_rng(0)) as cache:
        entries = [cache.add(scan, Coded.unknown(scan.geometry.shape, len(heads)))]
        judge = Judge(cache, entries, Proposer(view, heads, expert.parents, library.compute))
        judgement = judge.judge(library.network(expert), iter(entries), prototypes, is_quick=True)
    return {name: signs.likeness for name, signs in judgement.signs(expert.structures).items()}
