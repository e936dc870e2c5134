"""The scans to segment, among the files and folders that a user gives."""

import functools
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from graftseg.datasets.filenames import channel_of, distinct_tails, file_key
from graftseg.runtime.errors import DataError
from graftseg.scans import Series, Source, holds_segments, is_2d_name, stem
from graftseg.scans.formats import READ
from graftseg.scans.listing import gather_series, list_files

MAX_CHANNEL_FILES = 8


@dataclass(frozen=True)
class Input:
    """The files or series of one scan, a channel each, and a stem for its output that no other input has."""

    paths: tuple[Source, ...]
    name: str

    def separately(self) -> list[Input]:
        """Each file as a scan of its own, for when a model knows no scan with this many channels."""
        if len(self.paths) == 1:
            return [self]
        return [Input((path,), f"{self.name}_{number:04d}") for number, path in enumerate(self.paths)]


def find_inputs(paths: Sequence[Path], skipped: Path | None = None) -> list[Input]:
    """Every scan in these files and folders: in the order given, and sorted within a folder.

    The folder `skipped` is passed over, and so are files of segments.
    """
    files: dict[tuple[Path, str], Path] = {}
    problems: list[str] = []
    resolved = functools.cache(Path.resolve)
    is_skipped = functools.cache(lambda folder: skipped and resolved(folder).is_relative_to(resolved(skipped)))
    for path in map(Path, paths):
        try:
            if not os.path.exists(path):  # noqa: PTH110 (never raises)
                raise DataError(f"{path}: no such file or folder.")
            for file in list_files(path) if path.is_dir() else [path]:
                if not is_skipped(folder := file.parent):
                    files.setdefault((resolved(folder), file.name), file)
        except DataError as error:
            problems.extend(error.problems)
    scans = [source for source in gather_series(list(files.values())) if not holds_segments(source)]
    if not scans and not problems:
        where = ", ".join(map(str, paths)) or "No input was given"
        problems.append(f"{where}: no scan found. Give {READ} images, or folders of them.")
    if problems:
        raise DataError(problems)
    return as_inputs(scans)


def as_inputs(scans: list[Source]) -> list[Input]:
    return _uniquely_named(_grouped(scans))


def _grouped(files: list[Source]) -> list[Input]:
    runs: dict[tuple[Path, str, str], dict[int, Source]] = defaultdict(dict)
    for path in files:
        if channel := channel_of(stem(path)):
            runs[path.parent, channel[0], path.name[len(stem(path)) :]][channel[1]] = path
    lengths: dict[Path, set[int]] = defaultdict(set)
    for (folder, _, _), run in runs.items():
        lengths[folder].add(len(run))
    cases = {}
    for (folder, name, _), run in runs.items():
        if _are_channels(run, lengths[folder]):
            channels = Input(tuple(run[number] for number in sorted(run)), name)
            cases.update(dict.fromkeys(channels.paths, channels))
    return list(dict.fromkeys(cases.get(path) or Input((path,), stem(path)) for path in files))


def _are_channels(run: dict[int, Source], lengths_in_folder: set[int]) -> bool:
    """Channels count from 0 without a gap, and are few. Pictures are frames unless all runs are as long."""
    if sorted(run) != list(range(len(run))) or len(run) > MAX_CHANNEL_FILES:
        return False
    return len(lengths_in_folder) == 1 or not is_2d_name(run[0].name)


def _uniquely_named(inputs: list[Input]) -> list[Input]:
    """Inputs that share a stem get their folders' names in front or, in one folder, a number behind."""
    namesakes: dict[str, list[Input]] = defaultdict(list)
    for item in inputs:
        namesakes[file_key(item.name)].append(item)
    longer: dict[Input, str] = {}
    for same in (same for same in namesakes.values() if len(same) > 1):
        longer.update(
            zip(same, distinct_tails([(*folders_of(item.paths[0]), item.name) for item in same]), strict=True)
        )
    counts = Counter(key for item in inputs for key in _output_keys(item))
    taken = {key for key, count in counts.items() if count == 1}
    named = []
    for item in inputs:
        if any(counts[key] > 1 for key in _output_keys(item)):
            choices = numbered(item, longer.get(item, item.name))
            item = next(choice for choice in choices if taken.isdisjoint(_output_keys(choice)))
            taken |= _output_keys(item)
        named.append(item)
    return named


def numbered(item: Input, name: str) -> Iterator[Input]:
    """The input under this name, then under the name with 2, 3 and so on behind it."""
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return (replace(item, name=choice) for choice in names)


def folders_of(source: Source) -> tuple[str, ...]:
    """The names of the folders around it, outermost first."""
    place = source.path.resolve().parent if isinstance(source, Series) else source.parent.resolve()
    return place.parts[1:]


def _output_keys(item: Input) -> set[str]:
    return {file_key(each.name) for each in (item, *item.separately())}
