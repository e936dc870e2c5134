"""Detect the layout of the data set at a path, and find its cases."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from graftseg.datasets.case_list import is_case_list, read_case_list, with_series
from graftseg.datasets.cases import Case
from graftseg.datasets.declaration import Declaration, read_declaration
from graftseg.datasets.filenames import file_key
from graftseg.datasets.folders import LAYOUTS, pair_folder
from graftseg.datasets.masks.segmented import with_segment_names
from graftseg.datasets.patients import with_patients
from graftseg.runtime.errors import DataError, collecting
from graftseg.scans import count_frames, path_of, read_raster
from graftseg.scans.listing import entries, list_scans

DECLARATION = "dataset.json"
CASE_LIST = "cases.csv"


@dataclass(frozen=True)
class Layout:
    root: Path
    name: str
    declaration: Declaration
    cases: tuple[Case, ...]
    notes: tuple[str, ...]


def find_layout(path: Path, problems: list[str]) -> Layout:
    """Find the cases that pair up, and report other files in `problems`. Raise `DataError` if there is no layout."""
    if not path.exists():
        raise DataError(f"{path}: no such file or folder.")
    if not path.is_dir() and path.suffix.lower() not in (".csv", ".tsv", ".json"):
        raise DataError(f"{path}: not a data set. {LAYOUTS}")
    root = path if path.is_dir() else path.parent
    files = {entry.name.lower(): Path(entry) for entry in entries(root)}
    if path != root:
        files.pop(CASE_LIST, None)
        files[DECLARATION if path.suffix.lower() == ".json" else CASE_LIST] = path
    declaration = Declaration()
    if DECLARATION in files:
        with collecting(problems):
            declaration = read_declaration(files[DECLARATION])
    notes: list[str] = []
    if CASE_LIST in files and (path != root or is_case_list(files[CASE_LIST])):
        name, cases = "CSV", read_case_list(files[CASE_LIST], problems)
    elif declaration.cases:
        name, cases = declaration.layout or "Decathlon", _existing(declaration.cases, problems)
        notes = _unlisted(declaration.cases, root) if cases else []
    else:
        name, cases = pair_folder(root, problems, notes)
        name = declaration.layout or name
    cases = with_segment_names(with_patients(_distinct(cases, problems)), declaration.structures, problems, notes)
    frames = tuple(frame for case in cases for frame in _frames(case, notes))
    return Layout(root, name, declaration, frames, tuple(notes))


def _existing(cases: Sequence[Case], problems: list[str]) -> list[Case]:
    kept = []
    for case in cases:
        missing = [path for path in case.images + case.labels if isinstance(path, Path) and not path.exists()]
        problems.extend(f"{path}: listed in {DECLARATION}, but missing. Add it, or unlist it." for path in missing)
        with collecting(problems):
            kept += [] if missing else [with_series(case)]
    return kept


def _unlisted(cases: Sequence[Case], root: Path) -> list[str]:
    folder, listed = root / "imagesTr", {path for case in cases for path in case.images}
    found = list_scans(folder) if folder.is_dir() else []
    others = [each for each in found if path_of(each) not in listed]
    if not others:
        return []
    return [f"{DECLARATION} does not list {len(others)} of the images, such as {others[0].name}: not used."]


def _distinct(cases: list[Case], problems: list[str]) -> list[Case]:
    by_name: dict[str, list[Case]] = defaultdict(list)
    for case in cases:
        by_name[file_key(case.name)].append(case)
    problems.extend(
        f"{other.images[0]}: the case {other.name!r} comes twice (also as {first.images[0]}). Keep one."
        for first, *others in by_name.values()
        for other in others
    )
    return [same[0] for same in by_name.values()]


def _frames(case: Case, notes: list[str]) -> list[Case]:
    """Split a time series with a 4D label map into a case per frame. Empty frames count as not annotated."""
    count = 1 if case.label_names else count_frames(case.labels[0])
    if count == 1 or len(case.images) > 1 or count_frames(case.images[0]) != count:
        return [case]
    try:
        annotated = [index for index, frame in enumerate(read_raster(case.labels[0]).values) if frame.any()]
    except DataError:
        return [case]  # Loading the case will report the error.
    if len(annotated) < count:
        notes.append(f"{case.labels[0]}: {count - len(annotated)} of its {count} frames are empty: not used.")
    return [replace(case, name=f"{case.name}_frame{index:02d}", frame=index) for index in annotated]
