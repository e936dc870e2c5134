"""Finding the backbones of imported experts: in the model, in the file, or on the hub as `learn` does."""

import re
from collections.abc import Iterable, Sequence

from safetensors import SafetensorError
from safetensors.torch import load

from graftseg.networks.backbones.checkpoints import fetch
from graftseg.networks.pretrained import Pretrained
from graftseg.networks.staging import stage_backbone
from graftseg.runtime.errors import GraftsegError
from graftseg.runtime.progress import Progress
from graftseg.sharing.graft import Graft, damaged, tensor_checksum
from graftseg.store.records import Backbone, Expert, File
from graftseg.store.writing import Writer

_HUB_NAME = r"(\w[\w.-]*/)?\w[\w.-]*"


def resolve_backbones(experts: Sequence[Expert], graft: Graft, writer: Writer, progress: Progress) -> list[Expert]:
    """Return the experts with backbones that the model has already, or that are now staged."""
    wanted, needed = _whole(graft.index.experts), _whole(experts)
    found = {file: _obtain(wanted[file], graft, writer, progress) for file in needed}

    def resolved(backbone: Backbone) -> Backbone:
        whole = found[backbone.weights]
        if not _is_start_of(backbone, whole):
            raise damaged(graft.path, f"it gives two shapes for the backbone {whole.source.name}")
        return whole.replace(architecture=backbone.architecture)

    return [
        expert.replace(
            backbone=resolved(expert.backbone),
            acceptance=expert.acceptance.replace(encoder=resolved(expert.acceptance.encoder)),
        )
        for expert in experts
    ]


def _whole(experts: Iterable[Expert]) -> dict[File, Backbone]:
    """Return, for each backbone file, the record that uses all of its blocks."""
    records = (backbone for expert in experts for backbone in expert.backbones)
    return {each.weights: each for each in sorted(records, key=lambda each: each.architecture.blocks)}


def _is_start_of(part: Backbone, whole: Backbone) -> bool:
    blocks = min(part.architecture.blocks, whole.architecture.blocks)
    return whole.architecture.replace(blocks=blocks) == part.architecture


def _obtain(wanted: Backbone, graft: Graft, writer: Writer, progress: Progress) -> Backbone:
    """Find a backbone by the checksum of its tensors, so that a copy from a folder serves for the one on the hub."""
    model, source, shape = writer.model, wanted.source, wanted.architecture

    def is_wanted(pretrained: Pretrained) -> bool:
        found = tensor_checksum({name: tensor.float().numpy() for name, tensor in pretrained.weights.items()})
        return pretrained.architecture == shape and found == graft.index.fingerprints.get(wanted.weights.path)

    stored = (each for each in _whole(model.experts).values() if _is_start_of(wanted, each))
    for each in sorted(stored, key=lambda each: (each.architecture.blocks, each.source != source)):
        if is_wanted(pretrained := Pretrained.within(shape, load(model.read(each.weights)))):
            if each.architecture == shape:
                return each
            return stage_backbone(each.source.replace(blocks=shape.blocks), pretrained, writer)
    if not source.revision:
        try:
            pretrained = Pretrained(shape, load(graft.contents[wanted.weights]))
        except (SafetensorError, KeyError) as error:
            raise damaged(graft.path, f"{wanted.weights.path} is not safetensors") from error
    elif re.fullmatch(_HUB_NAME, source.name):
        progress.say(f"Taking the backbone {source.name} from the Hugging Face hub, or its cache.")
        try:
            pretrained = fetch(source)
        except (GraftsegError, ValueError) as error:
            raise GraftsegError(
                f"{graft.path}: it needs the backbone {source.name} at revision {source.revision}, which could not "
                "be fetched. Check the connection, or import into a model that has this backbone."
            ) from error
    else:
        raise damaged(graft.path, f"{source.name!r} names no model on the hub")
    if not is_wanted(pretrained):
        raise damaged(graft.path, f"the backbone {source.name} is not the one that it was trained on")
    return stage_backbone(source, pretrained, writer)
