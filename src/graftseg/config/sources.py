"""Pretrained models: where one comes from, and its shape."""

from typing import Annotated, Self

from pydantic import Field, PositiveFloat, PositiveInt

from graftseg.config.base import Frozen


class ModelSource(Frozen):
    """A pretrained transformer: a hub model at a pinned `revision` or, with none, a folder.

    At most its first `blocks` are used.
    """

    name: str
    revision: Annotated[str, Field(pattern="^[0-9a-f]{40}$")] | None = None
    blocks: PositiveInt | None = None


class Architecture(Frozen):
    """The shape of a vision transformer, as its checkpoint declares it.

    A Swin has `stages`, the number of blocks in each. Its widths and heads are then the first stage's, and
    `grid` is the side of its windows.
    """

    blocks: Annotated[int, Field(ge=1, le=64)]
    width: PositiveInt
    ffn_width: PositiveInt
    heads: PositiveInt
    patch_px: PositiveInt
    grid: PositiveInt
    eps: PositiveFloat
    quick_gelu: bool
    input_norm: bool
    stages: Annotated[tuple[Annotated[int, Field(ge=1, le=32)], ...], Field(max_length=4)] = ()

    def at_stage(self, stage: int) -> Self:
        return self.replace(**{key: getattr(self, key) << stage for key in ("width", "ffn_width", "heads")})
