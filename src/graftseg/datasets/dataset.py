"""A labelled data set, which is opened without decoding any image and loaded one case at a time."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from graftseg.datasets.cases import Case, Labels
from graftseg.datasets.layouts import Layout, find_layout
from graftseg.datasets.masks.layers import Layers
from graftseg.datasets.masks.legend import Legend, discover_legend
from graftseg.datasets.masks.reading import WHITE, read_mask
from graftseg.datasets.structures import Structure
from graftseg.labels.names import name_key
from graftseg.labels.runs import distinct
from graftseg.runtime.errors import DataError, collecting
from graftseg.scans import Scan, holds_segments, read_scan
from graftseg.scans.limits import MAX_STRUCTURES


@dataclass(frozen=True, eq=False)
class Dataset:
    """The cases and structures of a data set.

    `coding` turns a case's mask files into label values, and `structures` are all or some of its structures.
    `channel_names` are those of dataset.json, if any. `notes` describe harmless oddities of the layout.
    """

    root: Path
    layout: str
    cases: tuple[Case, ...]
    structures: tuple[Structure, ...]
    channel_names: tuple[str, ...]
    coding: Legend | Layers
    notes: tuple[str, ...] = ()

    def load(self, case: Case) -> tuple[Scan, Labels]:
        """Return the case's scan, and its labels on the scan's grid. This is safe to call from several threads."""
        try:
            scan = read_scan(case.images)
        except DataError as error:
            raise DataError([*error.problems, *_mask_problems(case)]) from error
        if case.frame is not None:
            frame = scan.frames()[case.frame]
            scan = replace(frame, pixels=frame.pixels.copy())  # A view would keep the whole series in memory.
        elif scan.may_be_time:
            scan = replace(scan, may_be_time=False)  # With one label map, the fourth axis holds channels.
        labels = self.coding.read(case, scan)
        annotated = dict(zip((structure.value for structure in self.coding.structures), labels.annotated, strict=True))
        return scan, replace(labels, annotated=tuple(annotated[structure.value] for structure in self.structures))

    def labelled_in(self, case: Case) -> set[Structure]:
        """Return the structures that have a voxel in a case. Its image is read only if the mask alone cannot tell."""
        if isinstance(self.coding, Legend):
            table = self.coding.table
            codes = read_mask(case.labels[0], case.frame, table.keys()).found
            if table.keys() >= set(codes):
                return self.structures_in({table[code] for code in codes})
        return self.structures_in(distinct(self.load(case)[1].values))

    def structures_in(self, values: Collection[int]) -> set[Structure]:
        """Return the structures to which any of these values of `Labels.values` belongs."""
        return {structure for structure in self.structures if not structure.members.isdisjoint(values)}

    def named(self, names: Mapping[int, str]) -> Dataset:
        """Return the data set with `names` for its structures, by label value. Raise `DataError` if they do not fit."""
        problems: list[str] = []
        structures = _named(self.coding, names, self.root, problems)
        if problems:
            raise DataError(problems)
        return replace(self, structures=structures)


def open_dataset(path: Path, names: Mapping[int, str] | None = None, threads: int = 2) -> Dataset:
    """Open the data set in a folder or a CSV file. `names` gives the structures their names, by label value.

    Raise one `DataError` with every problem that shows without decoding the images.
    """
    problems: list[str] = []
    dataset = gather(path, names or {}, threads, problems)
    if problems or dataset is None:
        raise DataError(problems)
    return dataset


def gather(path: Path, names: Mapping[int, str], threads: int, problems: list[str]) -> Dataset | None:
    """Open as much of the data set as is valid, and report the rest in `problems`."""
    with collecting(problems):
        layout = find_layout(Path(path), problems)
        cases = _of_one_kind(layout.cases, problems)
        coding = _coding(layout, cases, threads, problems)
        if not coding.structures and not problems:
            problems.append(no_labelled_voxel(layout.root))
        if len(coding.structures) > MAX_STRUCTURES:
            problems.append(f"{path}: {len(coding.structures)} structures, over the limit of {MAX_STRUCTURES}.")
        structures = _named(coding, names, layout.root, problems)
        channel_names = layout.declaration.channel_names
        return Dataset(layout.root, layout.name, cases, structures, channel_names, coding, layout.notes)
    return None


def no_labelled_voxel(root: Path) -> str:
    return f"{root}: no mask has a labelled voxel. Check that the masks were exported with their labels."


def _mask_problems(case: Case) -> list[str]:
    problems: list[str] = []
    for path in dict.fromkeys(case.labels):
        with collecting(problems):
            if not holds_segments(path):  # Segments cannot be read without the image's grid.
                read_mask(path, case.frame)
    return problems


def _of_one_kind(cases: tuple[Case, ...], problems: list[str]) -> tuple[Case, ...]:
    is_layered = 2 * sum(bool(case.label_names) for case in cases) > len(cases)
    usual = "a mask or a segment per structure" if is_layered else "one label map"
    problems.extend(
        f"{case.labels[0]}: the other cases have {usual}. Label this one in the same way."
        for case in cases
        if bool(case.label_names) != is_layered
    )
    return tuple(case for case in cases if bool(case.label_names) == is_layered)


def _coding(layout: Layout, cases: tuple[Case, ...], threads: int, problems: list[str]) -> Legend | Layers:
    if cases and cases[0].label_names:
        return Layers.of(cases)
    if layout.declaration.structures:
        return Legend.declared(layout.declaration.structures, layout.declaration.ignore)
    return discover_legend(cases, threads, problems)


def _named(coding: Legend | Layers, names: Mapping[int, str], root: Path, problems: list[str]) -> tuple[Structure, ...]:
    structures = {structure.value: structure for structure in coding.structures}
    for given, name in names.items():
        value = coding.table.get(given, given) if isinstance(coding, Legend) else given
        if len(structures) == 1 and given in (1, WHITE) and min(structures) in (1, WHITE):
            value = min(structures)
        if not name_key(name):
            problems.append(f"{root}: label {given} is given an empty name.")
        elif value in structures:
            structures[value] = replace(structures[value], name=name.strip())
        elif given and structures:
            held = ", ".join(map(str, structures))
            problems.append(f"{root}: label {given} is named {name!r}, but the masks hold only {held}.")
    counts = Counter(name_key(structure.name) for structure in structures.values() if structure.name)
    for key in (key for key, count in counts.items() if count > 1):
        same = " and ".join(f"{s.name!r} ({s.value})" for s in structures.values() if name_key(s.name or "") == key)
        problems.append(f"{root}: {same} are one name. Give each structure its own.")
    return tuple(structures.values())
