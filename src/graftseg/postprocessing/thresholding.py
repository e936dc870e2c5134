"""Thresholding probabilities: which structure gets a pixel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from graftseg.labels.hierarchy import depths
from graftseg.labels.maps import LabelMap
from graftseg.postprocessing.probabilities import ProbabilityCrop
from graftseg.scans.writing import PROBABILITY_SCALE
from graftseg.store.records import Structure


@dataclass(frozen=True)
class Thresholding:
    """Of the structures whose probability is above `threshold`, the one with the highest rank gets the pixel.

    A nested structure ranks above those around it, and an auxiliary label below the expert's own structures.
    """

    ranks: Sequence[int]
    outermost: Sequence[bool]
    threshold: float

    @classmethod
    def of(cls, structures: Sequence[Structure], parents: Mapping[str, str], threshold: float) -> Self:
        nested = depths([each.name for each in structures], parents)
        auxiliaries = sum(each.is_auxiliary for each in structures)
        ranks = [
            depth + (0 if each.is_auxiliary else auxiliaries) for depth, each in zip(nested, structures, strict=True)
        ]
        return cls(ranks, [depth == 0 for depth in nested], threshold)

    def label_slice(self, crops: Sequence[ProbabilityCrop], target: LabelMap, confidence: NDArray[np.uint8]) -> None:
        """Label the empty slice `target`, and write its labelled pixels' probabilities to `confidence`, as bytes."""
        if not crops:
            return
        best, total = np.zeros((2, *target.shape), np.float32)
        for crop in crops:
            box, probabilities, rank = crop.box, crop.probabilities, np.float32(self.ranks[crop.head])
            score = probabilities + rank * (probabilities > self.threshold) if rank else probabilities
            np.copyto(target[box], crop.head + 1, where=score > best[box])
            np.maximum(best[box], score, out=best[box])
            # The sum keeps a gap from opening where two neighbours share a pixel, and neither passes the threshold.
            if self.outermost[crop.head]:
                total[box] += probabilities
        is_labelled = np.maximum(best, total, out=best) > self.threshold
        target *= is_labelled
        ranks = np.array([0, *self.ranks], np.float32)[target[is_labelled]]
        confidence[is_labelled] = (best[is_labelled] - ranks).clip(self.threshold, 1) * PROBABILITY_SCALE
