"""From chances to labels: which structure gets a pixel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from graftseg.labels.hierarchy import depths
from graftseg.labels.maps import LabelMap
from graftseg.postprocessing.probabilities import Patch
from graftseg.scans.writing import CERTAIN
from graftseg.store.records import Structure


@dataclass(frozen=True)
class Thresholding:
    """Of the structures whose chance passes `threshold`, the highest rank wins: the innermost, and a guide last."""

    ranks: Sequence[int]
    outermost: Sequence[bool]
    threshold: float

    @classmethod
    def of(cls, structures: Sequence[Structure], parents: Mapping[str, str], threshold: float) -> Self:
        nested, auxiliaries = (
            depths([each.name for each in structures], parents),
            sum(each.is_auxiliary for each in structures),
        )
        ranks = [
            depth + (0 if each.is_auxiliary else auxiliaries) for depth, each in zip(nested, structures, strict=True)
        ]
        return cls(ranks, [depth == 0 for depth in nested], threshold)

    def label_slice(self, patches: Sequence[Patch], target: LabelMap, confidence: NDArray[np.uint8]) -> None:
        """Fill one empty slice and, at its labelled pixels, their probabilities from 0 to `CERTAIN`."""
        if not patches:
            return
        best, total = np.zeros((2, *target.shape), np.float32)
        for patch in patches:
            box, probabilities, rank = patch.box, patch.probabilities, np.float32(self.ranks[patch.place])
            score = probabilities + rank * (probabilities > self.threshold) if rank else probabilities
            np.copyto(target[box], patch.place + 1, where=score > best[box])
            np.maximum(best[box], score, out=best[box])
            # Summed, so that no gap opens where two neighbours share a pixel and neither has half of it.
            if self.outermost[patch.place]:
                total[box] += probabilities
        is_labelled = np.maximum(best, total, out=best) > self.threshold
        target *= is_labelled
        ranks = np.array([0, *self.ranks], np.float32)[target[is_labelled]]
        confidence[is_labelled] = (best[is_labelled] - ranks).clip(self.threshold, 1) * CERTAIN
