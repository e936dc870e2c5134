"""`forget` removes an expert and its files from the model."""

from dataclasses import dataclass
from pathlib import Path

from graftseg.runtime.errors import GraftsegError
from graftseg.sharing.lineage import dependencies, descendants, without
from graftseg.store.records import structure_names
from graftseg.store.writing import Writer


@dataclass(frozen=True)
class Forgotten:
    """What `Model.forget` did.

    Attributes:
        name: The expert that was removed.
        heirs: The experts that started from its weights, and so keep some of what it learned.
        notes: Sentences that say what else has changed.
        undeleted: Its files that the system would not remove. The model no longer uses them.
    """

    name: str
    heirs: tuple[str, ...]
    notes: tuple[str, ...]
    undeleted: tuple[Path, ...]


def forget(name: str, writer: Writer) -> Forgotten:
    """Remove the expert called `name` from the writer's model, unless others depend on it."""
    model = writer.model
    removed, experts = model.expert(name), model.experts
    if dependants := [f"'{each.name}'" for each in experts if removed in dependencies(each, experts)]:
        raise GraftsegError(
            f"{model.folder}: '{removed.name}' cannot be forgotten, since others stack on it or use its structures as "
            f"auxiliary labels. Forget these first, in this order: {', '.join(dependants[::-1])}."
        )
    kept = without(removed, experts)
    relatives = [each for each in model.family(removed.family) if each is not removed]
    notes = []
    if any(each.name == removed.replaces for each in relatives):
        notes.append(f"It no longer takes scans over from '{removed.replaces}'.")
    if not relatives:
        notes.append(f"Family '{removed.family}' was removed too." + ("" if kept else " The model is now empty."))
    elif lost := [s.name for s in removed.structures if s.name not in structure_names(relatives)]:
        notes.append(f"Its family no longer segments {', '.join(lost)}.")
    if relatives and relatives[0].name != removed.family:
        notes.append(f"Family '{removed.family}' is now called '{relatives[0].name}', after its oldest expert.")
    undeleted = writer.keep_only(kept)
    return Forgotten(removed.name, descendants(removed, experts), tuple(notes), tuple(undeleted))
