"""Signs, without labels, of how well a network draws the target's scans."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from graftseg.config.budget import Budget
from graftseg.labels.maps import Mask
from graftseg.metrics import dice
from graftseg.networks.contract import STRIDE, patch_coordinates
from graftseg.networks.segmenter import Segmenter
from graftseg.store.adaptation import QualityEstimates
from graftseg.store.records import Structure
from graftseg.training.adaptation.shapes import shape_fits
from graftseg.training.losses.prototypes import Dictionary, members_of, prototypes
from graftseg.training.objective import KEPT_PROTOTYPES
from graftseg.training.pseudo_labels.candidates import Component, candidates_in, choose
from graftseg.training.pseudo_labels.predictions import CachedScanPredictor, RawPrediction
from graftseg.transforms.augmentation import with_less_contrast
from graftseg.transforms.slice_cache import Entry, SliceCache

_LEAST_CASES, _MOST_CASES, _MOST_SLICES = 3, 40, 500
_BUDGET_SHARE = 0.035
_STORING_S = 3.0
_OTHER_WORK = 1.4  # against the network's own time
_MISSED = QualityEstimates(agreement=0, confidence=0, plausibility=0, prototype_similarity=None)


@dataclass(frozen=True)
class QualityReport:
    """`cases` have each scan's signs, by structure. `prototypes` are the target's, as an expert stores them."""

    cases: list[dict[int, QualityEstimates]]
    prototypes: Tensor

    def estimates(self, heads: Sequence[Structure]) -> dict[str, QualityEstimates]:
        """Means over the scans in which each was found. Missing it more often than the source did lowers plausibility.

        A structure that need not be there, and was not found, is left out unless all are.
        """
        means = {}
        for index, head in enumerate(heads):
            if found := [case[index].model_dump() for case in self.cases if index in case]:
                known = {sign: [each[sign] for each in found if each[sign] is not None] for sign in found[0]}
                if head.prior and head.prior.is_expected:
                    known["plausibility"] += [0] * int(head.prior.presence * len(self.cases) - len(found))
                mean = {sign: round(fmean(values), 3) if values else None for sign, values in known.items()}
                means[head.name] = QualityEstimates.model_validate(mean)
            elif head.prior.is_expected if head.prior else not any(other.prior for other in heads):
                means[head.name] = _MISSED
        return means or {head.name: _MISSED for head in heads}


class QualityEstimator:
    def __init__(self, cache: SliceCache, entries: Sequence[Entry], proposer: CachedScanPredictor) -> None:
        self._cache, self.proposer = cache, proposer
        slices = np.cumsum([entry.slicing.count for entry in entries[:_MOST_CASES]])
        self.entries = entries[: max(int((slices <= _MOST_SLICES).sum()), _LEAST_CASES)]

    def reserve_s(self, network: Segmenter, budget: Budget) -> float:
        """The time to keep back from training, for the signs and for storing the expert."""
        spec, compute, tokens = network.spec, self.proposer.compute, 8
        images = torch.zeros(2, spec.plan.preprocessing.planes, tokens * STRIDE, tokens * STRIDE, device=compute.device)
        seconds = []
        for _ in range(2):  # the first pass is slow
            started = time.monotonic()
            with torch.no_grad(), compute.autocast():
                network.eval()(images, patch_coordinates(tokens, tokens).expand(2, -1, -1, -1).to(images)).cpu()
            seconds.append(time.monotonic() - started)
        pixels = np.cumsum([2 * self.proposer.pixels(entry, range(entry.slicing.count)) for entry in self.entries])
        costs = pixels * _OTHER_WORK * min(seconds) / images[:, 0].numel()
        return float(np.clip(budget.share_s(_BUDGET_SHARE), costs[:_LEAST_CASES][-1], costs[-1])) + _STORING_S

    def in_time(self, budget: Budget, spared_s: float) -> Iterator[Entry]:
        last_s = 0.0
        for number, entry in enumerate(self.entries):
            if number >= _LEAST_CASES and last_s > budget.left_s - spared_s - _STORING_S * 0.75:
                return
            started_s = budget.elapsed_s
            yield entry
            last_s = budget.elapsed_s - started_s

    def judge(
        self, network: Segmenter, entries: Iterator[Entry], source: Tensor | None, is_quick: bool = False
    ) -> QualityReport:
        """`source` are the prototypes to compare with. A quick look leaves out the changed copy, and so agrees."""
        proposer, spec = self.proposer, network.spec
        seen = Dictionary(spec.heads + 1, KEPT_PROTOTYPES, spec.recipe.decoder.widths[0]).to(proposer.compute.device)
        sums: list[Tensor] = []

        def watched(images: Tensor, coordinates: Tensor) -> Tensor:
            logits, features = network.logits_and_features(images, coordinates)
            members = members_of(logits.sigmoid())
            centres = prototypes(features.flatten(2).float(), members).float()
            sums.append((centres * members.sum(2, keepdim=True)).sum(0))
            seen.add(centres)
            return logits

        cases = []
        for entry in entries:
            slices, run = self._cache.slices(entry), range(entry.slicing.count)
            sums.clear()
            proposal = proposer.propose(watched, entry, slices, run)
            drawn = again = self._drawn(proposal)
            if not is_quick:
                changed = with_less_contrast(slices, entry.darkest[:, None, None])
                again = self._drawn(proposer.propose(network, entry, changed, run, more_tokens=1))
            prototype_similarity = _prototype_similarity(torch.stack(sums).sum(0).cpu(), source)
            order = (index for index in (*proposer.outermost, *proposer.nested) if index in drawn)
            whole, priors = {i: _whole(drawn[i], proposal) for i in order}, [head.prior for head in proposer.heads]
            fits = shape_fits(whole, slices, proposal.spacing, priors)
            case = {}
            for index, piece in drawn.items():
                case[index] = QualityEstimates(
                    agreement=dice(whole[index], _whole(again.get(index), proposal)) / 100,
                    confidence=piece.probability,
                    plausibility=piece.fit * fits[index] if priors[index] else None,
                    prototype_similarity=prototype_similarity[index],
                )
            cases.append(case)
        return QualityReport(cases, seen.entries.cpu())

    def _drawn(self, proposal: RawPrediction) -> dict[int, Component]:
        proposer, priors = self.proposer, [head.prior for head in self.proposer.heads]

        def mask(index: int) -> Mask:
            if index in proposer.outermost:
                return np.where(proposal.outer == index + 1, proposal.probability > 0.5, False)
            return np.isin(proposal.inner, np.add(proposer.members[index], 1))

        found = {index: candidates_in(mask(index), proposal, prior) for index, prior in enumerate(priors)}
        return choose(found, proposal, priors)


def _whole(piece: Component | None, proposal: RawPrediction) -> Mask:
    mask = np.zeros(proposal.probability.shape, bool)
    if piece:
        mask[piece.box] = piece.mask
    return mask


def _prototype_similarity(own: Tensor, source: Tensor | None) -> dict[int, float | None]:
    """Cosines between each structure's `own` prototype and the source's, both taken from their background's."""
    prototype_similarity: dict[int, float | None] = defaultdict(lambda: None)
    if source is not None:
        ours, theirs = (F.normalize(each, dim=1) for each in (own, source.sum(1).cpu()))
        cosines = F.cosine_similarity(ours[1:] - ours[0], theirs[1:] - theirs[0]).clamp(0, 1).tolist()
        prototype_similarity |= {index: cosine for index, cosine in enumerate(cosines) if theirs[index + 1].any()}
    return prototype_similarity
