"""Find the scans and masks under a folder."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from graftseg.runtime.errors import DataError
from graftseg.scans.dicom.series import Series, find_series
from graftseg.scans.formats import Source, is_dicom, is_scan_name
from graftseg.scans.limits import MAX_FILES

SYSTEM_FOLDERS = frozenset({"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information"})


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """Return a folder's entries sorted by name, without hidden and system entries."""
    try:
        with os.scandir(folder) as found:
            visible = [e for e in found if not e.name.startswith(".") and e.name not in SYSTEM_FOLDERS]
    except OSError as error:
        raise DataError(f"{folder}: cannot be read ({error.strerror}).") from error
    return sorted(visible, key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in entries(folder) if _is_folder(entry)]


def list_scans(folder: Path) -> list[Source]:
    """Return every scan or mask under `folder`, sorted."""
    return gather_series(list_files(folder))


def list_files(folder: Path) -> list[Path]:
    """Return the files of every scan or mask under `folder`."""
    paths: list[Path] = []
    for path in map(Path, walk_files(folder)):
        if is_scan_name(path.name) or is_dicom(path):
            paths.append(path)
        if len(paths) > MAX_FILES:
            raise DataError(f"{folder}: over the limit of {MAX_FILES:,} files. Give a part of it.")
    return paths


def series_in(folder: Path) -> list[Series]:
    """Return the DICOM scans under `folder`."""
    return [source for source in list_scans(folder) if isinstance(source, Series) and not source.has_segments]


def gather_series(sources: Sequence[Source]) -> list[Source]:
    """Replace the DICOM files among `sources` by their series. DICOM files that belong to no series are dropped."""
    dicom = dict.fromkeys(source for source in sources if isinstance(source, Path) and is_dicom(source))
    by_first: dict[Source, list[Source]] = {path: [] for path in dicom}
    for series in find_series(dicom):
        by_first[series.first.path].append(series)
    return [each for source in sources for each in by_first.get(source, [source])]


def walk_files(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Yield the path of every visible file, as text. Links are followed, unless they lead back to a folder `above`."""
    real = folder.resolve()
    if real in above:
        return
    for entry in entries(folder):
        if _is_folder(entry):
            yield from walk_files(Path(entry), above | {real})
        else:
            yield entry.path


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link in a loop counts as a file, so that reading it reports the problem.
        return False
