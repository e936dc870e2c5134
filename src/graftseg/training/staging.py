"""The tensors of a new expert, as files that wait for its record."""

from collections.abc import Mapping
from typing import NamedTuple

from safetensors.torch import save
from torch import Tensor

from graftseg.store.records import File
from graftseg.store.writing import Writer


class Staged(NamedTuple):
    weights: File
    supports: File
    prototypes: File


def stage_tensors(
    writer: Writer, name: str, weights: Mapping[str, Tensor], supports: Tensor, prototypes: Tensor
) -> Staged:
    def staged(stem: str, tensors: Mapping[str, Tensor]) -> File:
        return writer.stage(
            "experts", stem, ".safetensors", save({k: v.cpu().contiguous() for k, v in tensors.items()})
        )

    return Staged(
        staged(name, weights),
        staged(f"{name}-supports", {"supports": supports}),
        staged(f"{name}-prototypes", {"prototypes": prototypes}),
    )
