"""A backbone's pretrained weights."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from graftseg.config.sources import Architecture


@dataclass(frozen=True)
class Pretrained:
    """A backbone's shape, and its float32 weights under our own names."""

    architecture: Architecture
    weights: Mapping[str, Tensor]

    @classmethod
    def within(cls, architecture: Architecture, weights: Mapping[str, Tensor]) -> Pretrained:
        """Take the weights that `architecture` needs from a checkpoint that may have more blocks."""
        kept = (n for n in weights if not n.startswith("blocks.") or int(n.split(".")[1]) < architecture.blocks)
        return cls(architecture, {name: weights[name] for name in kept})

    def first(self, blocks: int | None) -> Pretrained:
        """Return the backbone cut off after this many blocks, if it has more."""
        count = min(blocks or self.architecture.blocks, self.architecture.blocks)
        return self.within(self.architecture.replace(blocks=count), self.weights)
