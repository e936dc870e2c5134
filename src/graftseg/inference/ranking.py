"""From chances to labels: which structure gets a pixel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from graftseg.inference.drawing import LabelMap
from graftseg.inference.nesting import ancestors
from graftseg.store.records import Structure

_NEGLIGIBLE = 0.018  # a structure whose chances all lie below this is not worth resampling


@dataclass(frozen=True)
class Ranking:
    """Of the structures whose chance passes `threshold`, the highest rank wins: the innermost, and a guide last."""

    ranks: Tensor
    outermost: Tensor
    threshold: float

    @classmethod
    def of(
        cls, structures: Sequence[Structure], parents: Mapping[str, str], threshold: float, device: torch.device
    ) -> Self:
        names = {structure.name for structure in structures}
        depths = torch.tensor([len(names.intersection(ancestors(s.name, parents))) for s in structures], device=device)
        guides = torch.tensor([structure.is_guide for structure in structures], device=device)
        return cls(depths + guides.sum() * ~guides, depths == 0, threshold)

    def draw(self, chances: Tensor, target: LabelMap, layers: Mapping[int, NDArray[np.bool_]]) -> None:
        """Fill one slice from chances (structures, h, w). Each of `layers` gets its structure wherever it passes."""
        (present,) = torch.where(chances.amax((1, 2)) > _NEGLIGIBLE)
        if not len(present):
            return
        chances = F.interpolate(chances[present][None], target.shape, mode="bilinear")[0]
        # Summed, so that no gap opens where two neighbours share a pixel and neither has half of it.
        anything = torch.maximum(chances[self.outermost[present]].sum(0), chances.amax(0))
        rows, columns = torch.where(anything > self.threshold)
        inside = chances[:, rows, columns].T
        winners = present[(inside + self.ranks[present] * (inside > self.threshold)).argmax(1)] + 1
        target[rows.cpu().numpy(), columns.cpu().numpy()] = winners.cpu().numpy()
        for row, place in enumerate(present.tolist()):
            if place in layers:
                layers[place][...] = (chances[row] > self.threshold).cpu().numpy()
