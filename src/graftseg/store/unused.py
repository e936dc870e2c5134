"""Which files of a model folder belong to no expert.

`model.json` alone cannot tell: after an older copy of it is restored, the folder holds whole experts that it does not
list. So a file is in use while any record in the folder names it.
"""

import json
import re
from collections.abc import Iterator, Set
from pathlib import Path

from graftseg.store.folder import Snapshot
from graftseg.store.records import FILE_PATTERN

SHELVES = ("experts", "backbones")


def unused_files(before: Snapshot, after: Snapshot) -> list[Path]:
    """Those that a change has freed, and any tensors that a killed writer left without a record. Records come first."""
    folder, used = after.folder, _files(after)
    present = {
        name for shelf in SHELVES for path in folder.glob(f"{shelf}/*") if _is_ours(name := f"{shelf}/{path.name}")
    }
    freed = _files(before) - used
    freed_weights = freed & {expert.weights.path for expert in before.experts}
    unused = present - used
    for record in [name for name in unused - freed if name.endswith(".json")]:
        named = _named_files(folder / record)
        if named is None:  # it could need any file
            unused &= freed
        elif not named & freed_weights:  # else it is another record of an expert that was forgotten
            unused -= {record, *named}
    return [folder / name for name in sorted(unused, key=lambda name: (not name.endswith(".json"), name))]


def _files(model: Snapshot) -> set[str]:
    return {file.path for file in (*model.manifest.experts, *(f for expert in model.experts for f in expert.files))}


def _is_ours(name: str) -> bool:
    return re.match(FILE_PATTERN, name) is not None


def _named_files(record: Path) -> Set[str] | None:
    """None if the record cannot be read. It is not validated, since a later release may have written it."""
    try:
        return set(_paths(json.loads(record.read_bytes()))) if record.is_file() else None
    except OSError, ValueError, RecursionError:
        return None


def _paths(value: object) -> Iterator[str]:
    if isinstance(value, str) and _is_ours(value):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _paths(each)
