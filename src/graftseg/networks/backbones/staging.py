"""The frozen networks under a new expert: taken from the model where it has them, and fetched where not."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import save
from torch import Tensor

from graftseg.config.recipe import Recipe, Source
from graftseg.config.recipe_files import load_recipe
from graftseg.networks import text
from graftseg.networks.backbones.checkpoints import fetch, is_cached
from graftseg.networks.backbones.vit import Pretrained
from graftseg.networks.cache import Library
from graftseg.runtime.errors import GraftsegError
from graftseg.store.records import Backbone, Expert
from graftseg.store.writing import Writer


@dataclass(frozen=True)
class Foundation:
    record: Backbone
    pretrained: Pretrained

    def first(self, blocks: int | None) -> Foundation:
        return Foundation(self.record.first(blocks), self.pretrained.first(blocks))


def recipe_for(given: Path | None, replaces: Expert | None) -> Recipe:
    """A replacement starts from stored weights, so it keeps their recipe, or at least what shapes them."""
    recipe = load_recipe(given or "default")
    if replaces is None:
        return recipe
    if given is None:
        # The paper's rates suit its own way of adapting, and no other.
        was_cycled = replaces.recipe.adaptation and replaces.recipe.adaptation.cycle
        changed = ("name", "schedule", "adaptation") if was_cycled else ("adaptation",)
        router = replaces.recipe.router
        if router.method == "spread":
            router = router.model_copy(update={"method": recipe.router.method})
        changes = {part: getattr(recipe, part) for part in changed}
        return replaces.recipe.model_copy(update=changes | {"router": router})
    for part in ("backbone", "updates", "decoder", "gate"):
        if getattr(without_paths(recipe), part) != getattr(replaces.recipe, part):
            raise GraftsegError(
                f"The new expert starts from the weights of '{replaces.name}', so the recipe cannot change [{part}]."
            )
    return recipe


def foundations(
    recipe: Recipe, replaces: Expert | None, library: Library, writer: Writer
) -> tuple[Foundation, Foundation]:
    """The backbone, and the router's encoder. Where they are one network, they share one file."""
    if replaces:
        backbone, source = _stored(replaces.backbone, library), recipe.router.encoder
        if source and _anonymous(source) != replaces.recipe.router.encoder:
            return backbone, _obtain(source, library, writer)
        return backbone, _stored(replaces.acceptance.pooling_encoder, library)
    blocks, router_blocks = recipe.backbone.blocks, recipe.router.backbone_blocks
    depth = blocks if recipe.router.encoder else blocks and max(blocks, router_blocks)
    whole = _obtain(recipe.backbone.model_copy(update={"blocks": depth}), library, writer)
    router = _obtain(recipe.router.encoder, library, writer) if recipe.router.encoder else whole.first(router_blocks)
    is_swin = bool(whole.record.architecture.stages)
    if is_swin != recipe.draws_slabs or (is_swin and blocks) or router.record.architecture.stages:
        raise GraftsegError(
            f"Recipe '{recipe.name}': the decoder 'unetr' goes with a Swin backbone, whole, and with a ViT as "
            '[router.encoder]. Start from base = "swin-moe" for that, and from "default" for any other backbone.'
        )
    return whole.first(blocks), router


def whole_encoder(
    encoder: Foundation, recipe: Recipe, start: Expert | None, library: Library, writer: Writer
) -> Foundation:
    """The router's encoder with all of its blocks, if they can be had without the network. Otherwise as it is."""
    if start and start.acceptance.pooled_block and start.acceptance.pooling_encoder == encoder.record:
        return _stored(start.acceptance.encoder, library)
    source = encoder.record.source if start else recipe.router.encoder or recipe.backbone
    source = source.model_copy(update={"blocks": None})
    is_at_hand = (_find(source, library) or is_cached(source)) if source.revision else not start
    return _obtain(source, library, writer) if is_at_hand else encoder


def gate_text(recipe: Recipe, names: Sequence[str], replaces: Expert | None, library: Library) -> Tensor | None:
    """The text vector of an expert with a gate. A replacement keeps the one that its weights were trained with."""
    if replaces:
        return library.tensors(replaces.weights).get("gate.text")
    return text.embed(text.describe(names), recipe.gate.encoder) if recipe.gate else None


def _obtain(source: Source, library: Library, writer: Writer) -> Foundation:
    """A fetched backbone is staged into the model, which then needs neither hub nor folder again."""
    if stored := _find(source, library):
        return _stored(stored, library)
    return stage_backbone(_anonymous(source), fetch(source), writer)


def _find(source: Source, library: Library) -> Backbone | None:
    records = (record for expert in library.model.experts for record in expert.backbones)
    stored = [record for record in records if source.revision and record.source == source]
    return max(stored, key=lambda record: record.architecture.blocks, default=None)


def _stored(record: Backbone, library: Library) -> Foundation:
    return Foundation(record, library.pretrained(record))


def stage_backbone(source: Source, pretrained: Pretrained, writer: Writer) -> Foundation:
    file = writer.stage("backbones", Path(source.name).name, ".safetensors", save(dict(pretrained.weights)))
    return Foundation(Backbone(source=source, architecture=pretrained.architecture, weights=file), pretrained)


def without_paths(recipe: Recipe) -> Recipe:
    """The recipe as it is stored: a model tells nothing of the folders on the machine that made it."""
    return recipe.with_sources(_anonymous)


def _anonymous(source: Source) -> Source:
    return source if source.revision else source.model_copy(update={"name": Path(source.name).resolve().name})
