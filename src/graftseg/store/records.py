"""The schemas of the JSON files in a model folder: `model.json`, and one record for each expert.

To add a field to a stored expert:

1. Add it to `Expert`, or to the class that it belongs in, with a docstring and a default. Stored records lack the
   field and will get the default, so choose the value under which they behave as before. A constraint has to hold
   for every value that a release may have stored, or that model no longer opens.
2. Set it where `training/pipeline.py` builds the record. It is then stored, exported and shown by `info --json`.
3. Increase `FORMAT` if the current one has been released. Earlier releases refuse unknown fields, and the number makes
   them ask for an upgrade. Add a small model in the new format to `tests/fixtures/`.
4. If old records need another value than the default, add a step to `migrate_record` in `migration.py`, and a test.
   No other code may branch on a record's format.
5. If the field names a file, add it to `Expert.own_files`, `sharing/importing.py` and `sharing/validation.py`. If it
   names a structure, rename it in `routing.placement.renamed_for_family`. If it names an expert, update it in
   `sharing/placement.py` and `sharing/lineage.py`.

To rename a field, keep its key in JSON with `stored_as`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt

from graftseg.config.base import Frozen, stored_as
from graftseg.config.plan import Plan
from graftseg.config.recipe import Recipe
from graftseg.config.sources import Architecture, ModelSource
from graftseg.store.adaptation import Adaptation
from graftseg.store.priors import Prior

FORMAT = 5
MAX_THRESHOLD = 1.99
"""No two features lie more than 2 apart, so an expert with a higher threshold would accept every scan."""

FILE_PATTERN = r"^(experts|backbones)/[a-z0-9_-]+-[0-9a-f]{12}\.(json|safetensors)$"

Format = Annotated[int, Field(ge=1, le=FORMAT)]
Size = Literal["pixel", "slice", "field_of_view", "length"]


class File(Frozen):
    """A file inside the model. It is named after its content, and never changes."""

    path: Annotated[str, Field(pattern=FILE_PATTERN)]
    sha256: str
    size: int


class Backbone(Frozen):
    """A stored backbone. `source` describes the file, and `architecture` the first blocks of it that are used."""

    source: ModelSource
    architecture: Architecture
    weights: File

    def first(self, blocks: int | None) -> Self:
        """Return the same backbone, cut off after this many blocks if it has more."""
        count = min(blocks or self.architecture.blocks, self.architecture.blocks)
        return self.replace(architecture=self.architecture.replace(blocks=count))


class Structure(Frozen):
    """A structure that an expert segments."""

    model_config = stored_as(single_component="single_piece", is_auxiliary="is_guide")

    name: str
    value: int
    """The label value in the family's maps."""
    data_value: int
    """The label value in the training masks."""
    single_component: bool
    """Whether the structure was one connected component in the training masks."""
    data_colour: str | None = None
    """The colour in the training masks, where they were coloured."""
    overlaps: bool = False
    """Whether it shared voxels in the training masks with a structure that is neither around it nor inside it."""
    is_auxiliary: bool = False
    """Whether it is an earlier expert's structure, which this expert segments only to search inside it."""
    prior: Prior | None = None
    is_labelled: bool = True
    """Whether any training case labelled it."""

    @property
    def mark(self) -> int | str:
        """The colour or the value that stood for the structure in the training masks."""
        return self.data_colour or self.data_value


class Range(Frozen):
    low: PositiveFloat
    high: PositiveFloat


class Limits(Frozen):
    """The limits within which an expert accepts a scan."""

    encoder: Backbone
    """The network that gives the router's features."""
    threshold: PositiveFloat
    """The expert accepts the scans within this distance of its support features."""
    hounsfield: bool | None
    """Whether the training scans were in Hounsfield units. It is None if they differed."""
    colour: bool | None
    """Whether the training scans were in colour. It is None if they differed."""
    sizes_mm: dict[Size, Range]
    """The sizes of the training scans. It is empty for 2D images."""
    pooled_block: PositiveInt | None = None
    """The block that gives the pooled feature, if that is not the encoder's last."""
    usual: float = 0.8
    """A scan beyond this share of the threshold is marked for review."""

    @property
    def pooling_encoder(self) -> Backbone:
        """The part of the encoder that gives the pooled feature."""
        return self.encoder.first(self.pooled_block)


class Acceptance(Limits):
    """All that the router needs of an expert: its limits, its support features and its margin."""

    supports: File
    margin: Annotated[float, Field(ge=1)] | None = 1.0
    """To take a scan that an earlier family accepts, the expert must be nearer by this factor. None means never."""


class CurvePoint(Frozen):
    """A point on the learning curve."""

    step: int
    seconds: float
    loss: float
    crop_dice: float | None


class Training(Frozen):
    """The summary of the run that trained an expert."""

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
    """The Dice of each structure over `scored_cases` whole held-out scans."""
    curve: tuple[CurvePoint, ...]
    scored_step: int | None = None
    """The step at which the held-out scans were scored, and then joined the training. None means at the end."""


class Expert(Frozen):
    """An expert's record. Its tensors are in the files that the record names."""

    model_config = stored_as(auxiliaries="guides")

    format: Format = FORMAT
    name: str
    family: str
    stacks_on: tuple[str, ...]
    """The experts whose frozen LoRA updates lie under this one's or, with a gate, with which it shares a pass."""
    replaces: str | None
    structures: Annotated[tuple[Structure, ...], Field(min_length=1)]
    parents: dict[str, str]
    """The structure in which each nested structure lies. Either of the two may be an earlier expert's."""
    recipe: Recipe
    plan: Plan
    backbone: Backbone
    weights: File
    acceptance: Acceptance
    training: Training
    auxiliaries: tuple[Structure, ...] = ()
    """The auxiliary labels: earlier experts' structures, which this one segments only to search inside them."""
    hosts: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """For a structure that may lie in any of several earlier structures, all of those."""
    prototypes: File | None = None
    """Class means of the decoder's features (1 + heads, examples, width), background first, padded with zeros."""
    adaptation: Adaptation | None = None
    licence: str | None = None
    """The terms under which the expert was imported."""
    doubtful: tuple[str, ...] = ()
    """The structures that validation did not show to have been learned."""
    succeeds: bool = False
    """Whether this replacement takes over from the expert that it `replaces` on all scans."""
    takeover_margin: PositiveFloat = 1.0
    """Any other replacement takes over on the scans where its distance, times this factor, is the shorter one."""

    @property
    def heads(self) -> tuple[Structure, ...]:
        """The structures for which the network has an output channel, in their order."""
        return *self.structures, *self.auxiliaries

    @property
    def head_names(self) -> list[str]:
        return [head.name for head in self.heads]

    @property
    def started_from(self) -> str | None:
        """The expert from which this one was adapted, if any."""
        return self.adaptation.started_from if self.adaptation else None

    @property
    def learned(self) -> set[str]:
        """The names of the structures that the training data labelled."""
        return {structure.name for structure in self.structures if structure.is_labelled}

    @property
    def own_files(self) -> tuple[File, ...]:
        """The expert's tensor files, without the backbones, which it may share."""
        return tuple(filter(None, (self.weights, self.acceptance.supports, self.prototypes)))

    @property
    def backbones(self) -> tuple[Backbone, Backbone]:
        """The expert's backbone and its router's encoder. Between them, they use all the blocks in their files."""
        own, encoder = self.backbone, self.acceptance.encoder
        if own.source.blocks and own.source.replace(blocks=None) == encoder.source:
            # The router has the whole network in another file, so it does not use the last blocks of this one.
            own = own.replace(architecture=encoder.first(own.source.blocks).architecture)
        return own, encoder

    @property
    def files(self) -> tuple[File, ...]:
        return *self.own_files, *(backbone.weights for backbone in self.backbones)


class Manifest(Frozen):
    """The content of `model.json`, which lists the experts' records, oldest first."""

    format: Format = FORMAT
    experts: tuple[File, ...] = ()


def organ_priors(heads: Sequence[Structure], parents: Mapping[str, str]) -> dict[str, Prior]:
    """Return the priors of the organs: outermost structures that nearly every case has, at much the same size.

    A lone structure with nothing inside it could be a lesion, so it counts only if its size hardly varies.
    """
    names = {head.name for head in heads}
    found = {h.name: h.prior for h in heads if h.prior and h.prior.is_organ and parents.get(h.name) not in names}
    return {
        name: prior for name, prior in found.items() if len(found) > 1 or prior.is_regular or name in parents.values()
    }


def structure_names(experts: Iterable[Expert]) -> set[str]:
    return {structure.name for expert in experts for structure in expert.structures}


def family_parents(family: Sequence[Expert]) -> dict[str, str]:
    """Return the family's label hierarchy. An expert only ever adds to it."""
    return {inner: outer for expert in family for inner, outer in expert.parents.items()}


def family_hosts(family: Sequence[Expert]) -> dict[str, tuple[str, ...]]:
    return {inner: outers for expert in family for inner, outers in expert.hosts.items()}
