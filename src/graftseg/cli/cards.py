"""What `export`, `import` and `forget` print."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from graftseg.cli.printing import problems, say, table

if TYPE_CHECKING:
    from graftseg.sharing import Forgotten, Imported


def exported(card: dict[str, Any], out: Path) -> None:
    files = card["files"]
    say(f"Exported '{card['name']}' to {out} ({files[str(out)] / 1e6:.1f} MB).")
    _card(card)
    for beside in files.keys() - {str(out)}:
        say(f"The steps before and after the network are in {beside}.")
    if len(files) == 1 and not card["backbone"]["revision"]:
        say("Its backbone came from a folder, and so is in the file.")


def imported(result: Imported) -> None:
    if not result.added:
        say(f"The model has this expert already, as '{result.name}'. Nothing has changed.")
        return
    say(f"Imported '{result.name}'.")
    _card(result.card)
    say(*result.notes)


def forgotten(result: Forgotten) -> None:
    say(f"Forgot '{result.name}'.", *result.notes)
    if result.heirs:
        names = ", ".join(f"'{name}'" for name in result.heirs)
        say(f"These started from its weights, and may keep some of what it learned: {names}.")
    problems(f"{path}: no longer used, but could not be deleted. Delete it by hand." for path in result.undeleted)


def _card(card: dict[str, Any]) -> None:
    backbone, adaptation = card["backbone"], card["adaptation"]
    table(
        ("structure", "label", "validation Dice"),
        [(each["name"], each["label"], each["validation_dice"]) for each in card["structures"]],
    )
    say(f"scans: {card['modality']}, {card['channels']} channel(s)")
    say(f"trained: {card['training_cases']} cases, scored on {card['scored_cases']} held out, recipe {card['recipe']}")
    if adaptation:
        say(f"adapted: to {adaptation['scans']} scans, {adaptation['verdict']} (quality {adaptation['quality']:.2f})")
    say(f"backbone: {backbone['name']}" + (f" at {backbone['revision'][:12]}" if backbone["revision"] else ""))
    say(f"licence: {card['licence'] or 'none stated'}")
    for other in card["depends_on"]:
        say(f"with: '{other['name']}', licence: {other['licence'] or 'none stated'}")
