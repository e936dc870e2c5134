"""`import`, from top to bottom: read and check the file, find its backbones, place its experts, try them, store."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graftseg.runtime.progress import Progress
from graftseg.sharing.card import card
from graftseg.sharing.graft import Graft, unpack
from graftseg.store.records import Expert, File
from graftseg.store.writing import Writer


@dataclass(frozen=True)
class Imported:
    """`name` and `card` are the expert's in this model. `added` includes those that it depends on.

    `added` is empty if the model had the expert already. `notes` say where each went, and under which name.
    """

    name: str
    added: tuple[str, ...]
    card: dict[str, Any]
    notes: tuple[str, ...]


def import_file(
    path: Path, name: str | None, writer: Writer, progress: Progress, extends: str | None = None
) -> Imported:
    """`extends` names an expert whose family the new one is to join."""
    graft = unpack(path)
    from graftseg.sharing import backbones, placement, routing_conflicts, validation

    model = writer.model
    validation.check_records(graft)
    if twin := placement.twin(graft.index.experts[-1], model.experts):
        return Imported(twin.name, (), card(twin), ())
    experts, notes = placement.settle(graft.index.experts, model, name, extends)
    experts = [_staged(expert, graft, writer) for expert in backbones.grounded(experts, graft, writer, progress)]
    with validation.trial(writer.draft(*experts)) as cache:
        for expert in experts:
            validation.check_tensors(expert, cache, path)
        notes += routing_conflicts.warnings(experts[-1], cache)
    writer.commit(*experts)
    return Imported(experts[-1].name, tuple(e.name for e in experts), card(experts[-1], experts[:-1]), tuple(notes))


def _staged(expert: Expert, graft: Graft, writer: Writer) -> Expert:
    """With its own files named as `learn` would name them here. No path in the file is ever written to."""

    def staged(file: File, ending: str) -> File:
        return writer.stage("experts", expert.name + ending, ".safetensors", graft.contents[file])

    return expert.replace(
        weights=staged(expert.weights, ""),
        acceptance=expert.acceptance.replace(supports=staged(expert.acceptance.supports, "-supports")),
        prototypes=expert.prototypes and staged(expert.prototypes, "-prototypes"),
    )
