"""`import` reads and checks a file, places its experts, finds their backbones, tries them, and stores them."""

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
    """What `Model.import_expert` did.

    Attributes:
        name: The expert's name in this model.
        added: The experts that were added, with its dependencies. It is empty if the model had the expert already.
        card: The expert's card in this model.
        notes: Sentences that say which family each expert is in, and under which name.
    """

    name: str
    added: tuple[str, ...]
    card: dict[str, Any]
    notes: tuple[str, ...]


def import_file(
    path: Path, name: str | None, writer: Writer, progress: Progress, extends: str | None = None
) -> Imported:
    """Add the expert in a `.graft` file, under any new `name`, and to the family of any expert that it `extends`."""
    graft = unpack(path)
    # These need torch, which `export`, `forget` and a damaged file should not wait for.
    from graftseg.sharing import backbones, placement, routing_conflicts, validation

    model = writer.model
    validation.check_records(graft)
    if existing := placement.same_expert(graft.index.experts[-1], model.experts):
        return Imported(existing.name, (), card(existing), ())
    experts, notes = placement.place_imported(graft.index.experts, model, name, extends)
    experts = backbones.resolve_backbones(experts, graft, writer, progress)
    experts = [_staged(expert, graft, writer) for expert in experts]
    with validation.cpu_cache(writer.draft(*experts)) as cache:
        for expert in experts:
            validation.check_tensors(expert, cache, path)
        notes += routing_conflicts.conflict_notes(experts[-1], cache)
    writer.commit(*experts)
    return Imported(experts[-1].name, tuple(e.name for e in experts), card(*experts), tuple(notes))


def _staged(expert: Expert, graft: Graft, writer: Writer) -> Expert:
    """Stage the expert's own files under the names that `learn` would give. No path from the file is written to."""

    def staged(file: File, ending: str) -> File:
        return writer.stage("experts", expert.name + ending, ".safetensors", graft.contents[file])

    return expert.replace(
        weights=staged(expert.weights, ""),
        acceptance=expert.acceptance.replace(supports=staged(expert.acceptance.supports, "-supports")),
        prototypes=expert.prototypes and staged(expert.prototypes, "-prototypes"),
    )
