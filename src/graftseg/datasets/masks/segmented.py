"""Read cases whose label files name their own segments: Slicer segmentations, DICOM SEG and RTSTRUCT."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from graftseg.datasets.cases import Case
from graftseg.datasets.structures import Structure
from graftseg.labels.names import name_key
from graftseg.runtime.errors import DataError, collecting
from graftseg.scans import Scan, Series, Source, find_segments


def with_segment_names(
    cases: Sequence[Case], declared: Sequence[Structure], problems: list[str], notes: list[str]
) -> list[Case]:
    """List each file of segments once for each of its names, as if it were a mask per structure.

    A dataset.json chooses among the names. If it has none of them, a Slicer file is read as a plain label map.
    """
    files = dict.fromkeys(source for case in cases if not case.has_given_names for source in case.labels)
    names = {source: _segment_names(source) for source in files}
    held = {key: name for found in names.values() if isinstance(found, dict) for key, name in found.items()}
    wanted = {name_key(structure.name or "") for structure in declared} or set(held)
    if wanted.isdisjoint(held):
        names = {source: found if isinstance(source, Series) else None for source, found in names.items()}
    elif others := [name for key, name in held.items() if key not in wanted]:
        notes.append(f"dataset.json does not name {len(others)} of the segments, such as {others[0]!r}: not used.")
    named = []
    for case in cases:
        with collecting(problems):
            if not case.has_given_names:
                case = _with_label_per_segment(case, [names[each] for each in case.labels], wanted)
            named.append(case)
    return named


def read_segments(source: Source, names: Sequence[str], scan: Scan) -> Iterator[tuple[str, NDArray[np.bool_]]] | None:
    """Return the name and mask of each segment that has one of these names, or None if the file has no segments."""
    segments = find_segments(source)
    if segments is None:
        return None
    held, wanted = {name_key(segment.name) for segment in segments}, {name_key(name): name for name in names}
    if len(held) == len(wanted) == 1:  # A case list may give the only segment another name.
        return ((names[0], segment.mask_on(scan)) for segment in segments)
    if missing := [name for key, name in wanted.items() if key not in held]:
        has = ", ".join(segment.name for segment in segments)
        raise DataError(f"{source}: it has no segment {missing[0]!r}. Use one of its names: {has}.")
    return ((segment.name, segment.mask_on(scan)) for segment in segments if name_key(segment.name) in wanted)


def _segment_names(source: Source) -> dict[str, str] | DataError | None:
    try:
        segments = find_segments(source)
    except DataError as error:
        return DataError(error.problems)  # A new error has no traceback that keeps the file in memory.
    return None if segments is None else {name_key(segment.name): segment.name for segment in segments}


def _with_label_per_segment(
    case: Case, found: Sequence[dict[str, str] | DataError | None], wanted: Collection[str]
) -> Case:
    if all(names is None for names in found):
        return case
    pairs: list[tuple[Source, str]] = []
    for index, (source, names) in enumerate(zip(case.labels, found, strict=True)):
        if isinstance(names, DataError):
            raise names
        if names is None:
            pairs.append((source, case.label_names[index]))
        else:
            pairs += [(source, name) for key, name in names.items() if key in wanted]
    if not pairs:
        has = ", ".join(name for names in found if isinstance(names, dict) for name in names.values())
        cause = f"dataset.json names none of its segments ({has})" if has else "it has no segment"
        raise DataError(f"{case.labels[0]}: {cause}. Add one, or remove the case.")
    return replace(case, labels=tuple(source for source, _ in pairs), label_names=tuple(name for _, name in pairs))
