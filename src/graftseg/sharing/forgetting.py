"""`forget`: an expert and its files leave the model."""

from dataclasses import dataclass
from pathlib import Path

from graftseg.runtime.errors import GraftsegError
from graftseg.sharing.lineage import dependencies, heirs, without
from graftseg.store.writing import Writer


@dataclass(frozen=True)
class Forgotten:
    """`heirs` started from its weights, and so keep some of what it learned. `notes` say what else has changed.

    `undeleted` are its files that the system would not remove. The model no longer uses them.
    """

    name: str
    heirs: tuple[str, ...]
    notes: tuple[str, ...]
    undeleted: tuple[Path, ...]


def forget(name: str, writer: Writer) -> Forgotten:
    model = writer.model
    gone, experts = model.expert(name), model.experts
    if dependants := [f"'{each.name}'" for each in experts if gone in dependencies(each, experts)]:
        raise GraftsegError(
            f"{model.folder}: '{gone.name}' cannot be forgotten, since others stack on it or are guided by it. "
            f"Forget these first, in this order: {', '.join(dependants[::-1])}."
        )
    kept = without(gone, experts)
    relatives = [each for each in model.family(gone.family) if each is not gone]
    drawn = {s.name for each in relatives for s in each.structures}
    notes = []
    if any(each.name == gone.replaces for each in relatives):
        notes.append(f"It no longer takes scans over from '{gone.replaces}'.")
    if not relatives:
        notes.append(f"Family '{gone.family}' has gone with it." + ("" if kept else " The model is now empty."))
    elif lost := [s.name for s in gone.structures if s.name not in drawn]:
        notes.append(f"Its family no longer draws {', '.join(lost)}.")
    if relatives and relatives[0].name != gone.family:
        notes.append(f"Family '{gone.family}' is now called '{relatives[0].name}', after its oldest expert.")
    undeleted = writer.keep_only(kept)
    return Forgotten(gone.name, tuple(each.name for each in heirs(gone, experts)), tuple(notes), tuple(undeleted))
