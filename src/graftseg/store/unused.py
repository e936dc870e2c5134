"""Finding the files of a model folder that belong to no expert.

`model.json` alone cannot tell: after an older copy of it is restored, the folder holds whole experts that it does not
list. So a file is in use while any record in the folder names it.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from graftseg.store.folder import Snapshot
from graftseg.store.records import FILE_PATTERN

SUBFOLDERS = ("experts", "backbones")


def unused_files(before: Snapshot, after: Snapshot) -> list[Path]:
    """Return the files that a change has freed, and any tensors that a killed writer left without a record.

    Records come first, so that an interrupted deletion leaves no record without its tensors.
    """
    folder, used = after.folder, _files(after)
    paths = (f"{subfolder}/{path.name}" for subfolder in SUBFOLDERS for path in folder.glob(f"{subfolder}/*"))
    freed = _files(before) - used
    freed_weights = freed & {expert.weights.path for expert in before.experts}
    unused = {path for path in paths if re.match(FILE_PATTERN, path)} - used
    for record in [name for name in unused - freed if name.endswith(".json")]:
        named = _named_files(folder / record)
        if named is None:  # the record could need any file
            unused &= freed
        elif not named & freed_weights:  # otherwise it is another record of an expert that was forgotten
            unused -= {record, *named}
    return [folder / name for name in sorted(unused, key=lambda name: (not name.endswith(".json"), name))]


def _files(model: Snapshot) -> set[str]:
    return {file.path for file in (*model.manifest.experts, *(f for expert in model.experts for f in expert.files))}


def _named_files(record: Path) -> set[str] | None:
    """Return every string in a record, which includes its files' paths, or None if it cannot be read.

    The record is not validated, since a later release may have written it.
    """
    try:
        return set(strings_in(json.loads(record.read_bytes()))) if record.is_file() else None
    except OSError, ValueError, RecursionError:
        return None


def strings_in(value: object) -> Iterator[str]:
    """Yield every key and value that is a string, at any depth of a record's JSON."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.items() if isinstance(value, dict) else value:
            yield from strings_in(each)
