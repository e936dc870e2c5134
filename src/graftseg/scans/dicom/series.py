"""Sort DICOM files into scans by their headers, not by their folders."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from graftseg.scans.dicom.files import ENDINGS
from graftseg.scans.dicom.instances import Instance, read_instance

SEG_ENDING, RTSTRUCT_ENDING = ".seg.dcm", ".rtstruct.dcm"


@dataclass(frozen=True)
class Series:
    """The DICOM files of one scan, or one file of segments. `path` is that one file, or the files' folder.

    Like a file, a series has a `name` and a `parent`. The name comes from the path, never from a patient's tags.
    """

    path: Path
    name: str
    instances: tuple[Instance, ...] = field(compare=False, repr=False)
    shares_folder: bool = False

    @property
    def parent(self) -> Path:
        return self.path.parent

    @property
    def first(self) -> Instance:
        return self.instances[0]

    @property
    def has_segments(self) -> bool:
        return self.first.kind in ("SEG", "RTSTRUCT")

    def __str__(self) -> str:
        return f"{self.path} ({self.name.rpartition('_')[2]})" if self.shares_folder else str(self.path)


def find_series(files: Iterable[Path]) -> list[Series]:
    """Return the scans and segment files among DICOM files. Ancillary images count only if their study has no other."""
    instances = [instance for instance in map(read_instance, files) if instance]
    imaged = {instance.study for instance in instances if instance.kind in ("slice", "2d")}
    by_series: dict[tuple[str, int | None], list[Instance]] = defaultdict(list)
    groups = []
    for instance in instances:
        if instance.kind == "slice":
            by_series[instance.series, instance.series_number].append(instance)
        elif instance.kind != "ancillary" or instance.study not in imaged:
            groups.append([instance])
    groups += [stack for slices in by_series.values() for copy in _copies(slices) for stack in _stacks(copy)]
    return list(_named(groups))


def _copies(slices: Sequence[Instance]) -> list[list[Instance]]:
    """Split slices of one series UID into copies. A folder continues the series, unless it repeats its slices."""
    folders: dict[Path, list[Instance]] = defaultdict(list)
    for instance in slices:
        folders[instance.path.parent].append(instance)
    copies: list[list[Instance]] = []
    seen: set[object] = set()
    for files in folders.values():
        is_numbered = len({each.number for each in files}) == len(files)
        keys = [
            {f.position for f in each.frames} | ({each.number} - {None} if is_numbered else set()) for each in files
        ]
        is_stack = sum(len(each.frames) for each in files) > 1
        if not copies or (is_stack and 2 * sum(not seen.isdisjoint(key) for key in keys) > len(files)):
            copies.append([])
            seen = set()
        copies[-1] += files
        seen.update(*keys)
    return copies


def _stacks(slices: Sequence[Instance]) -> list[list[Instance]]:
    """Return a stack for each orientation. A single image across a stack is only a localiser, so it is left out."""
    stacks: list[list[Instance]] = []
    without_position = []
    for instance in slices:
        if not instance.frames or not instance.frames[0].has_position:
            without_position.append(instance)
        elif stack := next((each for each in stacks if each[0].frames[0].is_parallel(instance.frames[0])), None):
            stack.append(instance)
        else:
            stacks.append([instance])
    stacks = [stack for stack in stacks if len(stack) > 1 or len(stack[0].frames) > 1] or stacks or [[]]
    return [stack + without_position for stack in stacks]  # Any of these may be a slice that a stack lacks.


def _named(groups: Sequence[Sequence[Instance]]) -> Iterator[Series]:
    """Name each series after its only file, or else after its folder, with the series number if it shares that."""
    paths = [Path(os.path.commonpath(_comparable([each.path for each in group]))) for group in groups]
    per_path = Counter(paths)
    taken: Counter[tuple[Path, str]] = Counter()
    for group, path in sorted(zip(groups, paths, strict=True), key=lambda pair: (pair[1], pair[0][0].uids[1])):
        name = Path(os.path.abspath(path)).name or "scan"  # noqa: PTH100 (a link keeps its own name)
        if len(group) == 1:
            ending = next((e for e in (SEG_ENDING, RTSTRUCT_ENDING, *ENDINGS) if name.lower().endswith(e)), "")
            name = name[: len(name) - len(ending)] or name
        elif per_path[path] > 1:
            name = f"{name}_series{group[0].series_number or 0}"
            taken[path, name] += 1
            name += f"-{taken[path, name]}" if taken[path, name] > 1 else ""
        yield Series(path, name, tuple(group), per_path[path] > 1)


def _comparable(paths: list[Path]) -> list[Path]:
    return [path.absolute() for path in paths] if len({path.is_absolute() for path in paths}) > 1 else paths
