"""The backbones of a new expert. They are taken from the model if it has them, and otherwise fetched and staged."""

from pathlib import Path

from safetensors.torch import save

from graftseg.config.recipe import Recipe
from graftseg.config.recipe_files import without_path
from graftseg.config.sources import ModelSource
from graftseg.networks.backbones.checkpoints import fetch, is_cached
from graftseg.networks.backbones.swin import SwinTransformer
from graftseg.networks.cache import ModelCache
from graftseg.networks.decoders import decoder_of
from graftseg.networks.pretrained import Pretrained
from graftseg.runtime.errors import GraftsegError
from graftseg.store.records import Backbone, Expert
from graftseg.store.writing import Writer


def obtain_backbones(
    recipe: Recipe, replaces: Expert | None, cache: ModelCache, writer: Writer
) -> tuple[Backbone, Backbone]:
    """Return the backbone and the router's encoder. If they are the same network, they share one file."""
    if replaces:
        backbone, source = replaces.backbone, recipe.router.encoder
        if source and without_path(source) != replaces.recipe.router.encoder:
            return backbone, _obtain(source, cache, writer)
        return backbone, replaces.acceptance.pooling_encoder
    blocks, router_blocks = recipe.backbone.blocks, recipe.router.backbone_blocks
    depth = blocks if recipe.router.encoder else blocks and max(blocks, router_blocks)
    whole = _obtain(recipe.backbone.replace(blocks=depth), cache, writer)
    router = _obtain(recipe.router.encoder, cache, writer) if recipe.router.encoder else whole.first(router_blocks)
    is_swin = bool(whole.architecture.stages)
    if is_swin != (decoder_of(recipe).encoder is SwinTransformer) or (is_swin and blocks) or router.architecture.stages:
        raise GraftsegError(
            f"Recipe '{recipe.name}': the decoder 'unetr' needs a Swin backbone with `blocks` unset, and a ViT as "
            '[router.encoder]. Start from base = "swin-moe" for that, and from "default" for any other backbone.'
        )
    return whole.first(blocks), router


def whole_encoder(
    encoder: Backbone, recipe: Recipe, start: Expert | None, cache: ModelCache, writer: Writer
) -> Backbone:
    """Return the router's encoder with all of its blocks, if that needs no download. Otherwise return it unchanged."""
    if start and start.acceptance.pooled_block and start.acceptance.pooling_encoder == encoder:
        return start.acceptance.encoder
    source = encoder.source if start else recipe.router.encoder or recipe.backbone
    source = source.replace(blocks=None)
    is_at_hand = (_find(source, cache) or is_cached(source)) if source.revision else not start
    return _obtain(source, cache, writer) if is_at_hand else encoder


def _obtain(source: ModelSource, cache: ModelCache, writer: Writer) -> Backbone:
    """Find a backbone in the model, or fetch and stage it. The model then needs neither hub nor folder again."""
    if stored := _find(source, cache):
        return stored
    return stage_backbone(without_path(source), fetch(source), writer)


def _find(source: ModelSource, cache: ModelCache) -> Backbone | None:
    records = (record for expert in cache.model.experts for record in expert.backbones)
    stored = [record for record in records if source.revision and record.source == source]
    return max(stored, key=lambda record: record.architecture.blocks, default=None)


def stage_backbone(source: ModelSource, pretrained: Pretrained, writer: Writer) -> Backbone:
    file = writer.stage("backbones", Path(source.name).name, ".safetensors", save(dict(pretrained.weights)))
    return Backbone(source=source, architecture=pretrained.architecture, weights=file)
