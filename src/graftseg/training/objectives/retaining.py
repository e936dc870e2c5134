"""Learning beside earlier experts that share a gate with the new one."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from graftseg.networks.segmenter import Segmenter
from graftseg.training.objectives.supervised import Supervised, distillation_loss


@dataclass
class Retaining(Supervised):
    """The tokens that the new expert takes reach the `earlier` experts' frozen decoders too.

    So those are held, on the new scans, to what they gave before it came.
    """

    earlier: Sequence[Segmenter]
    retention: float

    def loss(self) -> Tensor:
        batch = self.draw().to(self.compute.device)
        with self.compute.autocast():
            with torch.no_grad():
                before = self.network.encode(batch.images, batch.places, newest=False)
                kept = torch.cat([each.decode(batch.images, before) for each in self.earlier], 1)
            maps = self.network.encode(batch.images, batch.places)
            old = torch.cat([each.decode(batch.images, maps) for each in self.earlier], 1)
            new = self.network.decode(batch.images, maps)
        return self.labelled_loss(new, batch) + self.retention * distillation_loss(old, kept)
