"""The JSON in a model folder. `migration` brings records of earlier formats up to these schemas."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt

from graftseg.config.base import Frozen, stored_as
from graftseg.config.plan import Plan
from graftseg.config.recipe import Recipe
from graftseg.config.sources import Architecture, ModelSource
from graftseg.store.adaptation import Adaptation
from graftseg.store.priors import Prior

FORMAT = 5
FILE_PATTERN = r"^(experts|backbones)/[a-z0-9_-]+-[0-9a-f]{12}\.(json|safetensors)$"

Size = Literal["pixel", "slice", "field_of_view", "length"]


class File(Frozen):
    """A file inside the model, named after its content and never changed."""

    path: Annotated[str, Field(pattern=FILE_PATTERN)]
    sha256: str
    size: int


class Backbone(Frozen):
    """`source` describes the file, and `architecture` the first blocks of it that are used."""

    source: ModelSource
    architecture: Architecture
    weights: File

    def first(self, blocks: int | None) -> Self:
        """The same backbone, cut off after this many blocks if it has more."""
        count = min(blocks or self.architecture.blocks, self.architecture.blocks)
        return self.replace(architecture=self.architecture.replace(blocks=count))


class Structure(Frozen):
    """`value` is its label in the family's maps. The training masks marked it by `data_colour`, or `data_value`.

    One that `overlaps` shared voxels there with a structure that is neither around it nor inside it.
    """

    model_config = stored_as(single_component="single_piece", is_auxiliary="is_guide")

    name: str
    value: int
    data_value: int
    single_component: bool
    data_colour: str | None = None
    overlaps: bool = False
    is_auxiliary: bool = False
    prior: Prior | None = None
    is_labelled: bool = True

    @property
    def mark(self) -> int | str:
        return self.data_colour or self.data_value


class Range(Frozen):
    low: PositiveFloat
    high: PositiveFloat


class Limits(Frozen):
    """The scans that an expert takes for its own: those within the distance `threshold` of its supports.

    A scan beyond the share `usual` of that distance is marked for review. `pooled_block` is set where the pooled
    feature comes from an earlier block than the encoder's last. `hounsfield` and `colour` are set where all its scans
    agreed on them, and `sizes_mm` is empty for 2D images.
    """

    encoder: Backbone
    threshold: PositiveFloat
    hounsfield: bool | None
    colour: bool | None
    sizes_mm: dict[Size, Range]
    pooled_block: PositiveInt | None = None
    usual: float = 0.8

    @property
    def pooling_encoder(self) -> Backbone:
        """The part of the encoder that gives the pooled feature."""
        return self.encoder.first(self.pooled_block)


class Acceptance(Limits):
    """To take a scan from an earlier family that accepts it, the expert has to be nearer by the factor `margin`.

    With None, it never takes one.
    """

    supports: File
    margin: Annotated[float, Field(ge=1)] | None = 1.0


class CurvePoint(Frozen):
    step: int
    seconds: float
    loss: float
    crop_dice: float | None


class Training(Frozen):
    """How the expert came about. `validation_dice` is over `scored_cases` whole held-out scans.

    They were scored after `scored_step` and trained on from there or, with None, scored at the end.
    """

    release: str
    compute: str
    seed: int
    steps: int
    seconds: float
    parameters: int
    cases: int
    held_out_cases: int
    scored_cases: int
    validation_dice: dict[str, float]
    curve: tuple[CurvePoint, ...]
    scored_step: int | None = None


class Expert(Frozen):
    """`parents` maps a structure to the one that it lies in; either may be an earlier expert's.

    `hosts` has, for a structure that lies now in one earlier structure and now in another, all of those.
    `auxiliaries` are earlier experts' structures that this one finds only to look inside them. With a gate in its
    recipe, `stacks_on` are the experts with which it shares a pass. `prototypes` holds class means of its
    decoder's features (1 + heads, examples, width), the background's first. Zeros fill the unused places.
    `licence` has the terms under which it was imported. `doubtful` are the structures that it was not shown to have
    learned.

    A replacement that `succeeds` its expert takes over from it on all scans. Otherwise it takes over on those where
    its distance, times `takeover_margin`, is the shorter one.
    """

    model_config = stored_as(auxiliaries="guides")

    format: Literal[1, 2, 3, 4, 5] = 5
    name: str
    family: str
    stacks_on: tuple[str, ...]
    replaces: str | None
    structures: Annotated[tuple[Structure, ...], Field(min_length=1)]
    parents: dict[str, str]
    recipe: Recipe
    plan: Plan
    backbone: Backbone
    weights: File
    acceptance: Acceptance
    training: Training
    auxiliaries: tuple[Structure, ...] = ()
    hosts: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    prototypes: File | None = None
    adaptation: Adaptation | None = None
    licence: str | None = None
    doubtful: tuple[str, ...] = ()
    succeeds: bool = False
    takeover_margin: PositiveFloat = 1.0

    @property
    def heads(self) -> tuple[Structure, ...]:
        """What its network puts out."""
        return *self.structures, *self.auxiliaries

    @property
    def learned(self) -> set[str]:
        """The names of the structures that its training data labelled."""
        return {structure.name for structure in self.structures if structure.is_labelled}

    @property
    def own_files(self) -> tuple[File, ...]:
        return tuple(filter(None, (self.weights, self.acceptance.supports, self.prototypes)))

    @property
    def backbones(self) -> tuple[Backbone, Backbone]:
        """Its own, and its router's encoder. Between them, they have all the blocks that their files hold."""
        own, encoder = self.backbone, self.acceptance.encoder
        if own.source.blocks and own.source.replace(blocks=None) == encoder.source:
            # The router has the whole network in another file, so it does not use the last blocks of this one.
            own = own.replace(architecture=encoder.first(own.source.blocks).architecture)
        return own, encoder

    @property
    def files(self) -> tuple[File, ...]:
        return *self.own_files, *(backbone.weights for backbone in self.backbones)


class Manifest(Frozen):
    """`model.json`: the experts' records, oldest first."""

    format: Literal[1, 2, 3, 4, 5] = 5
    experts: tuple[File, ...] = ()


def organ_priors(heads: Sequence[Structure], parents: Mapping[str, str]) -> dict[str, Prior]:
    """The priors of the structures that lie in no other, and that nearly every case has at much the same size.

    One that is alone, and holds nothing, could be a lesion unless its size hardly varies.
    """
    names = {head.name for head in heads}
    found = {h.name: h.prior for h in heads if h.prior and h.prior.is_organ and parents.get(h.name) not in names}
    return {
        name: prior for name, prior in found.items() if len(found) > 1 or prior.is_regular or name in parents.values()
    }


def family_parents(family: Sequence[Expert]) -> dict[str, str]:
    """The family's nesting. An expert only ever adds to it."""
    return {inner: outer for expert in family for inner, outer in expert.parents.items()}


def family_hosts(family: Sequence[Expert]) -> dict[str, tuple[str, ...]]:
    return {inner: outers for expert in family for inner, outers in expert.hosts.items()}
