"""What a recipe can say."""

from collections.abc import Callable
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from graftseg.config.base import Frozen, Share, Weight


class Source(Frozen):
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

    blocks: PositiveInt
    width: PositiveInt
    ffn_width: PositiveInt
    heads: PositiveInt
    patch_px: PositiveInt
    grid: PositiveInt
    eps: PositiveFloat
    quick_gelu: bool
    input_norm: bool
    stages: tuple[PositiveInt, ...] = ()

    def at_stage(self, stage: int) -> Self:
        return self.model_copy(update={key: getattr(self, key) << stage for key in ("width", "ffn_width", "heads")})


class Updates(Frozen):
    rank: Annotated[int, Field(ge=1, le=256)]
    stack: Literal["family", "all", "none"]


class Decoder(Frozen):
    """`widths` are the channels at 1/2, 1/4, 1/8 and 1/16 of the input's size. `unetr` is for a Swin."""

    kind: Literal["unet", "setr", "unetr"]
    widths: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt]


class Gating(Frozen):
    """Experts share one pass, and each token goes to the one whose text suits it best."""

    encoder: Source


class LossWeights(Frozen):
    dice: Weight
    cross_entropy: Weight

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
    weight_decay: Weight
    warmup: Share
    decay: Literal["linear", "cosine", "none"]
    batch: PositiveInt | None = None


class Matching(Frozen):
    """How scans are matched to an expert's supports.

    With no `encoder`, features come from the backbone's first `backbone_blocks`.
    """

    supports: Annotated[int, Field(ge=2, le=1024)]
    method: Literal["neighbours", "spread", "nearest"]
    backbone_blocks: PositiveInt
    encoder: Source | None = None


class Prototyping(Frozen):
    """The weights of the similarity and contrastive losses (Eq. 7), which begin after the share `warmup` of training.

    On the target, prototypes come from the pixels whose chance passes `confidence`.
    """

    similarity: Weight
    contrast: Weight
    dictionary: Annotated[int, Field(ge=1, le=10_000)]
    top_k: PositiveInt
    temperature: PositiveFloat
    confidence: Annotated[float, Field(ge=0.5, lt=1)]
    warmup: Share


class Cycling(Frozen):
    """The weights of the base losses, against 1 for segmentation."""

    consistency: Weight
    image_adversary: Weight
    output_adversary: Weight
    discriminator_rate: PositiveFloat


class Adapting(Frozen):
    """How `adapt` trains: by the paper's `cycle` if there is one, and otherwise with a teacher.

    `style` is the share of source crops that are restyled, and `teaching` the share of training with the teacher.
    With `anatomy`, its labels are held to the structures' priors. No result below `least_quality` is stored.
    """

    style: Share
    teaching: Share
    anatomy: bool
    least_quality: Share
    prototypes: Prototyping
    cycle: Cycling | None = None


class Recipe(Frozen):
    """An expert that was not adapted is stored without `adaptation`.

    With `wide_context`, a slice is shown with more of its neighbours than pays on a processor.
    """

    name: str
    backbone: Source
    updates: Updates
    decoder: Decoder
    objective: LossWeights
    schedule: Schedule
    router: Matching
    wide_context: bool = False
    gate: Gating | None = None
    adaptation: Adapting | None = None

    @property
    def draws_slabs(self) -> bool:
        return self.decoder.kind == "unetr"

    def with_sources(self, change: Callable[[Source], Source]) -> Self:
        """The recipe, with `change` applied to every pretrained model that it names."""
        router = self.router.model_copy(update={"encoder": self.router.encoder and change(self.router.encoder)})
        gate = self.gate and self.gate.model_copy(update={"encoder": change(self.gate.encoder)})
        return self.model_copy(update={"backbone": change(self.backbone), "router": router, "gate": gate})
