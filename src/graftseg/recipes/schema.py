"""What a recipe can say."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

Share = Annotated[float, Field(ge=0, le=1)]


class Frozen(BaseModel):
    """A value that is read from a file: checked once, and never changed."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class Source(Frozen):
    """A pretrained transformer: a hub model at a pinned `revision` or, with none, a folder.

    At most its first `blocks` are used.
    """

    name: str
    revision: Annotated[str, Field(pattern="^[0-9a-f]{40}$")] | None = None
    blocks: PositiveInt | None = None


class Architecture(Frozen):
    """The shape of a vision transformer, as its checkpoint declares it."""

    blocks: PositiveInt
    width: PositiveInt
    ffn_width: PositiveInt
    heads: PositiveInt
    patch_px: PositiveInt
    grid: PositiveInt
    eps: PositiveFloat
    quick_gelu: bool
    input_norm: bool


class Updates(Frozen):
    rank: Annotated[int, Field(ge=1, le=256)]
    stack: Literal["family", "all", "none"]


class Decoder(Frozen):
    """`widths` are the channels at 1/2, 1/4, 1/8 and 1/16 of the input's size."""

    kind: Literal["unet", "setr"]
    widths: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt]


class Objective(Frozen):
    dice: Annotated[float, Field(ge=0)]
    cross_entropy: Annotated[float, Field(ge=0)]

    @model_validator(mode="after")
    def _has_a_loss(self) -> Self:
        if not self.dice + self.cross_entropy:
            raise ValueError("dice and cross_entropy are both 0, so nothing would be learned")
        return self


class Schedule(Frozen):
    """`learning_rate` is the decoder's, `update_rate` the low-rank updates'. No `batch`: the plan's."""

    optimizer: Literal["adamw", "muon"]
    learning_rate: PositiveFloat
    update_rate: PositiveFloat
    weight_decay: Annotated[float, Field(ge=0)]
    warmup: Share
    decay: Literal["linear", "cosine"]
    batch: PositiveInt | None = None


class Matching(Frozen):
    """How scans are matched to an expert's supports.

    With no `encoder`, features come from the backbone's first `backbone_blocks`.
    """

    supports: Annotated[int, Field(ge=2, le=1024)]
    method: Literal["spread", "nearest"]
    backbone_blocks: PositiveInt
    encoder: Source | None = None


class Recipe(Frozen):
    name: str
    backbone: Source
    updates: Updates
    decoder: Decoder
    objective: Objective
    schedule: Schedule
    router: Matching
