"""Finding the scan files under a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from graftseg.errors import DataError
from graftseg.scans import is_scan_name

MAX_FILES = 1_000_000
SYSTEM_FOLDERS = frozenset({"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information"})


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """What a folder holds, by name, without hidden and system entries."""
    try:
        with os.scandir(folder) as found:
            visible = [e for e in found if not e.name.startswith(".") and e.name not in SYSTEM_FOLDERS]
    except OSError as error:
        raise DataError(f"{folder}: cannot be read ({error.strerror}).") from error
    return sorted(visible, key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in entries(folder) if _is_folder(entry)]


def list_scans(folder: Path) -> list[Path]:
    """Every scan or mask file under `folder`, sorted."""
    paths: list[Path] = []
    for name in walk_scans(folder):
        paths.append(Path(name))
        if len(paths) > MAX_FILES:
            raise DataError(f"{folder}: over the limit of {MAX_FILES:,} files. Give a part of it.")
    return paths


def walk_scans(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[str]:
    """The same paths as text. Links are followed, except back to a folder `above`."""
    real = folder.resolve()
    if real in above:
        return
    for entry in entries(folder):
        if _is_folder(entry):
            yield from walk_scans(Path(entry), above | {real})
        elif is_scan_name(entry.name):
            yield entry.path


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link in a loop: taken for a file, so that reading it gives the message
        return False
