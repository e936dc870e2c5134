"""From a proposal to labels that are safe to learn from.

A network that learns from its own drawing learns its errors too. So the drawing is held against two things that the
network does not know: each structure's prior, and that an organ has much the same brightness throughout one scan.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor
from torch.nn import functional as F

from graftseg.labels.boxes import Box
from graftseg.labels.maps import Mask
from graftseg.store.priors import Prior
from graftseg.training.pseudo_labels.candidates import Component, candidates_in, choose
from graftseg.training.pseudo_labels.predictions import RawPrediction
from graftseg.transforms.label_codes import EncodedLabels
from graftseg.transforms.slice_cache import DARK, Entry

_FAINTEST = 0.05  # no chance below this ever counts
_HINTED = 0.2  # of the threshold: enough for a voxel that looks like the organ
_SURE = 0.8
_UNSURE = 0.15
_STRAY = 0.3
_LIT_SHARE = 0.15  # of its usual size: with so much of an organ lit, its dark part is something else
_ALIKE_SPREADS, _LEAST_SPREAD = 3.0, 0.1
_SPREAD_PER_CONTRAST = 0.1  # at least, since a bright organ fades towards its edges and with the coil's field
_EVEN = 0.7  # of an organ, whose rim never has its look
_REACH_PX, _GROWING_REACH_PX = 4, 7
_SMALL = 0.85  # of its usual size
_THIN = 0.45  # the share of its voxels that are not on its outline
_SQUARE = (1, 3, 3)


@dataclass(frozen=True)
class PseudoLabels:
    """`merit` ranks each drawn structure among other scans'. `false_positives` were drawn, and are background."""

    encoded: EncodedLabels
    merit: dict[int, float]
    false_positives: Mask


def filter_pseudo_labels(
    proposal: RawPrediction,
    entry: Entry,
    slices: Tensor,
    outermost: Mapping[int, Sequence[int]],
    priors: Sequence[Prior | None],
    keeps_dim_rim: bool,
) -> PseudoLabels:
    probability, unknown_code = proposal.probability, len(priors) + 1
    values = F.avg_pool2d(slices.float(), 3, 1, 1, count_include_pad=False).movedim(1, 0).numpy()
    lit = (slices > (entry.darkest + DARK)[:, None, None]).any(1).numpy()
    claims = {index: _Claim.of(index, proposal, lit, priors[index]) for index in outermost}
    found = {index: candidates_in(claim.above(), proposal, priors[index]) for index, claim in claims.items()}
    drawn = choose(found, proposal, priors)
    looks = {i: look for i, piece in drawn.items() if (look := _Look.of(values, piece, proposal, priors[i]))}

    def alike(index: int) -> Mask:
        mask = claims[index].above(_HINTED if looks[index].may_grow else 1)
        z, y, x = np.unravel_index(np.flatnonzero(mask), mask.shape)
        mask[z, y, x] = looks[index].matches(values[:, z, y, x]) | (proposal.inner[z, y, x] > 0)
        return _opened(mask) if _opened(drawn[index].mask).sum() > 0.7 * drawn[index].mask.sum() else mask

    found |= {index: candidates_in(alike(index), proposal, priors[index]) for index in looks}
    chosen = choose(found, proposal, priors)
    codes, unknown = np.zeros_like(proposal.outer), proposal.torn.copy()
    for index, piece in chosen.items():
        may_grow = index in looks and looks[index].may_grow
        reach_px = _GROWING_REACH_PX if may_grow else _REACH_PX
        reach = np.round(reach_px * proposal.spacing[1:].mean() / proposal.spacing).astype(int)
        box = tuple(slice(max(s.start - r - 1, 0), s.stop + r + 1) for s, r in zip(piece.box, reach, strict=True))
        mask = np.zeros(codes.shape, bool)
        mask[piece.box] = piece.mask
        mask, claimed = mask[box], claims[index].above(box=box)
        if index in looks:
            mask, doubt = _outline(mask, claimed, looks[index].matches(values[:, *box]), reach, may_grow)
            # An organ's rim and ends may be dimmer than its middle. Cut off at each round, they would wear it away.
            if keeps_dim_rim:
                beside = ndimage.maximum_filter(mask, tuple(2 * np.maximum(reach // 2, 1) + 1))
                mask |= claimed & beside & (probability[box] > _SURE)
                doubt &= ~mask
            doubt |= mask & claimed & (probability[box] < _SURE * 2 * claims[index].threshold)
        else:
            hinted = (proposal.outer[box] == index + 1) & (probability[box] > _UNSURE)
            doubt = ndimage.binary_propagation(mask, mask=hinted | mask) & (probability[box] < _SURE)
        codes[box][mask & (claimed | (probability[box] < 0.5))] = index + 1  # a neighbour may look the same
        unknown[box] |= doubt
    for index in outermost:  # of a structure that comes and goes, a faint piece may be a true one
        if not ((prior := priors[index]) and prior.is_expected):
            unknown |= (proposal.outer == index + 1) & (probability > _UNSURE) & (probability < _SURE)
    unknown &= (codes == 0) | (probability < _SURE) | proposal.torn
    false_positives = (probability > _STRAY) & (codes == 0) & ~unknown
    np.copyto(codes, proposal.inner, where=(codes > 0) & (proposal.inner > 0))
    codes[unknown] = unknown_code
    # An organ that was not found lies somewhere, so nothing is known to be outside it.
    missed = {
        each for i, own in outermost.items() if i not in chosen and (p := priors[i]) and p.is_expected for each in own
    }
    merit = {index: piece.probability * piece.fit**0.25 for index, piece in chosen.items()}
    return PseudoLabels(
        EncodedLabels.plain(codes, [index not in missed for index in range(len(priors))]), merit, false_positives
    )


@dataclass(frozen=True)
class _Claim:
    """The voxels that could be one structure's. If it has to be there, `threshold` falls until there are enough."""

    proposal: RawPrediction
    index: int
    lit: Mask | None
    threshold: float

    @classmethod
    def of(cls, index: int, proposal: RawPrediction, lit: Mask, prior: Prior | None) -> _Claim:
        if not (prior and prior.is_expected):
            return cls(proposal, index, None, 0.5)
        usual = math.exp(prior.log_size.middle) / proposal.spacing.prod()
        own = (proposal.outer == index + 1) & (proposal.probability > _FAINTEST)
        is_lit = not prior.is_dark and (own & lit).sum() > _LIT_SHARE * usual
        probabilities, least = (
            np.sort(proposal.probability[own & lit if is_lit else own]),
            usual / math.exp(2 * prior.log_size.scatter),
        )
        threshold = min(float(probabilities[-math.ceil(least)]), 0.5) if least < len(probabilities) else _FAINTEST
        return cls(proposal, index, lit if is_lit else None, threshold)

    def above(self, share: float = 1, box: Box = ()) -> Mask:
        """Those that reach this share of the threshold: in `box`, or in the whole scan."""
        least = max(self.threshold * share, _FAINTEST)
        mask: Mask = (self.proposal.outer[box] == self.index + 1) & (self.proposal.probability[box] >= least)
        return mask if self.lit is None else mask & self.lit[box]


@dataclass(frozen=True)
class _Look:
    """An organ's brightness in one scan, by channel: the middle and spread of the densest half of its values.

    Only an organ that was drawn small `may_grow`, or it would spread through all tissue of its brightness.
    """

    middles: NDArray[np.float32]
    spreads: NDArray[np.float32]
    may_grow: bool

    @classmethod
    def of(
        cls, values: NDArray[np.float32], piece: Component, proposal: RawPrediction, prior: Prior | None
    ) -> _Look | None:
        """None unless it is an organ, and most of it has that look or the rest makes it too large: it may have two."""
        own = piece.mask & (proposal.inner[piece.box] == 0)
        if not (prior and prior.is_organ and own.any()):
            return None
        if ndimage.minimum_filter(own, _SQUARE, mode="constant").sum() < _THIN * own.sum():
            return None  # a thin wall's values are mixed with its neighbours' throughout
        probabilities, found = proposal.probability[piece.box][own], values[:, *piece.box][:, own]
        ordered = np.sort(found[:, probabilities >= np.quantile(probabilities, 0.3)])
        half = ordered.shape[1] // 2
        widths = ordered[:, half:] - ordered[:, : ordered.shape[1] - half]
        lows = ordered[np.arange(len(ordered)), widths.argmin(1)]
        around = values[:, *piece.box][:, ~piece.mask]
        contrast = np.abs(lows - np.median(around, 1)) if around.size else 0
        spreads = np.maximum(widths.min(1) / 1.35, _SPREAD_PER_CONTRAST * contrast)
        excess = piece.mask.sum() * proposal.spacing.prod() / math.exp(prior.log_size.middle)
        look = cls(lows + widths.min(1) / 2, spreads.clip(_LEAST_SPREAD), bool(excess < _SMALL))
        share = look.matches(found).mean()
        return look if share >= _EVEN or excess**2 * share > 1 else None

    def matches(self, values: NDArray[np.float32]) -> Mask:
        parts = zip(values, self.middles, self.spreads, strict=True)
        alike: Mask = np.all([np.abs(own - middle) < _ALIKE_SPREADS * spread for own, middle, spread in parts], 0)
        return alike


def _outline(mask: Mask, claimed: Mask, alike: Mask, reach: NDArray[np.int_], may_grow: bool) -> tuple[Mask, Mask]:
    """An organ with its rim, whose values are mixed, and what is in doubt: its holes, and what it could go on into."""
    filled = ndimage.binary_fill_holes(mask, ndimage.generate_binary_structure(2, 1)[None])
    mask = filled & (mask | alike)
    mask |= _dilated(mask) & (claimed | alike if may_grow else claimed)
    near = _opened(alike & ndimage.maximum_filter(mask, tuple(2 * reach + 1)))
    return mask, (_dilated(ndimage.binary_propagation(mask, mask=near | mask)) | filled) & ~mask


def _dilated(mask: Mask) -> Mask:
    return ndimage.maximum_filter(mask, _SQUARE)


def _opened(mask: Mask) -> Mask:
    return _dilated(ndimage.minimum_filter(mask, _SQUARE))
