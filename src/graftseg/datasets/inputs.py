"""Find the scans to segment among the files and folders that a user gives."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from graftseg.datasets.filenames import channel_of, distinct_tails, file_key
from graftseg.runtime.errors import DataError, collecting
from graftseg.scans import Series, Source, holds_segments, is_2d_name, stem
from graftseg.scans.formats import SUPPORTED_NAMES
from graftseg.scans.listing import gather_series, list_files

MAX_CHANNEL_FILES = 8


@dataclass(frozen=True)
class Input:
    """The files or series of one scan, one for each channel, and a unique stem for its output."""

    paths: tuple[Source, ...]
    name: str

    def separately(self) -> list[Input]:
        """Return each file as a scan of its own, for a model that knows no scan with this many channels."""
        if len(self.paths) == 1:
            return [self]
        return [Input((path,), f"{self.name}_{number:04d}") for number, path in enumerate(self.paths)]


def find_inputs(paths: Sequence[Path], skipped: Path | None = None) -> list[Input]:
    """Return every scan in these files and folders, in the order given and sorted within a folder.

    The folder `skipped` is left out, and so are files of segments.
    """
    files: dict[tuple[Path, str], Path] = {}
    problems: list[str] = []
    resolved = functools.cache(Path.resolve)
    is_skipped = functools.cache(lambda folder: skipped and resolved(folder).is_relative_to(resolved(skipped)))
    for path in map(Path, paths):
        with collecting(problems):
            if not path.exists():
                raise DataError(f"{path}: no such file or folder.")
            for file in list_files(path) if path.is_dir() else [path]:
                if not is_skipped(folder := file.parent):
                    files.setdefault((resolved(folder), file.name), file)
    scans = [source for source in gather_series(list(files.values())) if not holds_segments(source)]
    if not scans and not problems:
        where = ", ".join(map(str, paths)) or "No input was given"
        problems.append(f"{where}: no scan found. Give {SUPPORTED_NAMES} images, or folders of them.")
    if problems:
        raise DataError(problems)
    return as_inputs(scans)


def as_inputs(scans: list[Source]) -> list[Input]:
    """Group numbered files into the channels of one scan, and give each scan a unique name."""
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
    """Return whether numbered files are channels, which are few and count from 0 without a gap.

    Numbered 2D images are video frames, unless all the runs in their folder have the same length.
    """
    if sorted(run) != list(range(len(run))) or len(run) > MAX_CHANNEL_FILES:
        return False
    return len(lengths_in_folder) == 1 or not is_2d_name(run[0].name)


def _uniquely_named(inputs: list[Input]) -> list[Input]:
    """Make names unique. Inputs that share a stem get their folders' names as a prefix or, in one folder, a number."""
    by_name: dict[str, list[Input]] = defaultdict(list)
    for item in inputs:
        by_name[file_key(item.name)].append(item)
    longer: dict[Input, str] = {}
    for same in (same for same in by_name.values() if len(same) > 1):
        tails = distinct_tails([(*folders_of(item.paths[0]), item.name) for item in same])
        longer.update(zip(same, tails, strict=True))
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
    """Yield the input under this name, and then under the name with the suffixes 2, 3 and so on."""
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return (replace(item, name=choice) for choice in names)


def folders_of(source: Source) -> tuple[str, ...]:
    """Return the names of the folders around a source, outermost first."""
    folder = source.path.resolve().parent if isinstance(source, Series) else source.parent.resolve()
    return folder.parts[1:]


def _output_keys(item: Input) -> set[str]:
    return {file_key(each.name) for each in (item, *item.separately())}
