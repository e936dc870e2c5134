"""Naming a run's outputs. A name in an output folder belongs to the input that first had it."""

import itertools
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from graftseg.datasets import Input
from graftseg.datasets.filenames import file_key
from graftseg.datasets.inputs import folders_of, numbered
from graftseg.outputs.files import Outputs
from graftseg.outputs.identity import Identity
from graftseg.outputs.manifest import Outcome
from graftseg.outputs.state import BatchState


@dataclass(frozen=True)
class Task:
    """An input under its name in the output folder. `outdated` are its earlier outputs, made from other content."""

    item: Input
    identity: Identity
    outdated: tuple[Outcome, ...] = ()


def name_outputs(inputs: Sequence[Input], state: BatchState) -> list[Task]:
    """Return a task for each input. One that has outputs in the folder keeps their name, and others get a free one."""
    outputs, identities = state.outputs, [Identity(item) for item in inputs]
    by_name: dict[str, list[Outcome]] = defaultdict(list)
    for outcome in state.earlier.values():
        by_name[outcome.name].append(outcome)
    tasks = {}
    for identity, name in _earlier_names(identities, by_name, state).items():
        item = replace(identity.item, name=name)
        # An output that does not say what it was made from is outdated once it would be overwritten.
        outdated = (
            outcome
            for outcome in by_name[name]
            if outcome.input_sha256 or outcome.output == outputs.names(item)[0]
            if not _is_made_from(outcome, identity) and not state.is_edited(outcome)
        )
        tasks[identity] = Task(item, identity, tuple(outdated))
    taken = {file_key(name) for output, outcome in state.earlier.items() for name in (output, outcome.name)}
    new = [identity for identity in identities if identity not in tasks]
    # Inputs whose own name is free come first, so that none loses it to an input that has to be renamed.
    for identity in sorted(new, key=lambda each: not taken.isdisjoint(_keys(each.item, outputs))):
        item = identity.item
        choices = itertools.chain([item], numbered(item, "_".join([*folders_of(item.paths[0])[-1:], item.name])))
        item = next(choice for choice in choices if taken.isdisjoint(_keys(choice, outputs)))
        taken |= _keys(item, outputs)
        tasks[identity] = Task(item, identity)
    return [tasks[identity] for identity in identities]


def _earlier_names(
    identities: Sequence[Identity], by_name: dict[str, list[Outcome]], state: BatchState
) -> dict[Identity, str]:
    """Return the name that each input had before, if any. The latest output under a name says whose it is."""
    latest: dict[object, list[Outcome]] = defaultdict(list)
    for *_, outcome in by_name.values():
        latest[outcome.location_sha256 or (os.path.realpath(outcome.input), outcome.series)].append(outcome)
        latest[_file_name(outcome.input)].append(outcome)

    def at_location(identity: Identity) -> list[Outcome]:
        return latest[identity.location_sha256] + latest[os.path.realpath(identity.path), identity.series]

    def unchanged(identity: Identity) -> list[Outcome]:
        return [outcome for outcome in at_location(identity) if _is_made_from(outcome, identity)]

    def moved(identity: Identity) -> list[Outcome]:
        return [outcome for outcome in latest[_file_name(identity.path)] if _is_made_from(outcome, identity)]

    def changed(identity: Identity) -> list[Outcome]:
        """Match by location alone, except that a corrected mask and its name stay with the original content."""
        return [
            outcome
            for outcome in at_location(identity)
            if not any(each.input_sha256 and state.is_edited(each) for each in by_name[outcome.name])
        ]

    names: dict[Identity, str] = {}
    claimed: set[str] = set()
    for rule, identity in itertools.product((unchanged, moved, changed), identities):
        if identity not in names and (free := [each.name for each in rule(identity) if each.name not in claimed]):
            names[identity] = free[0]
            claimed.add(free[0])
    return names


def _is_made_from(outcome: Outcome, identity: Identity) -> bool:
    return outcome.input_sha256 is not None and outcome.input_sha256 == identity.input_sha256


def _file_name(path: str) -> str:
    return file_key(Path(path).name)


def _keys(item: Input, outputs: Outputs) -> set[str]:
    """Return the names that an input would take, without case, since the folder may be copied to such a system."""
    mask, _, probabilities = outputs.names(item)
    return {file_key(name) for name in (item.name, mask, Path(probabilities).name)}
