"""Opening the data that a report is given. Each path becomes one set of cases, with labels if it has them."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from graftseg.datasets import Case, Dataset, Labels, find_unlabelled
from graftseg.datasets.dataset import gather
from graftseg.datasets.filenames import IMAGE_WORDS, distinct_tails, is_word
from graftseg.datasets.folders import PART_NAMES
from graftseg.runtime.errors import DataError, GraftsegError, collecting
from graftseg.scans import Scan, files_of, read_scan
from graftseg.store.folder import Snapshot


@dataclass(frozen=True)
class CaseSet:
    """The cases under one path.

    `problems` explain why some files were left out or, if there is no `dataset`, why the set counts as unlabelled.
    """

    name: str
    cases: Sequence[Case]
    dataset: Dataset | None
    problems: Sequence[str]
    path: Path

    @property
    def files(self) -> Iterator[Path]:
        return (file for case in self.cases for source in (*case.images, *case.labels) for file in files_of(source))

    def without_folders(self, message: str) -> str:
        """Remove the folders above the set's own from the paths in a message, since the page may be shared."""
        root = self.path.resolve()
        elsewhere = (file.parent for file in self.files if not file.resolve().is_relative_to(root))
        folders = {str(folder) for folder in (self.path.parent, root.parent, *elsewhere) if folder.name}
        for folder in sorted(folders, key=len, reverse=True):
            message = re.sub(rf"(?<![^\s('\"]){re.escape(folder + os.sep)}", "", message)
        return message

    def load(self, case: Case) -> tuple[Scan, Labels | None]:
        return self.dataset.load(case) if self.dataset else (read_scan(case.images), None)


def open_sets(paths: Sequence[Path], model: Snapshot, labels: Mapping[int, str]) -> list[CaseSet]:
    """Open each distinct path as a set, and raise DataError if one holds no scan.

    `labels` names structures by their values in the masks.
    """
    given = {path.resolve(): path for path in paths}
    structures = [structure.name for expert in model.experts for structure in expert.structures]
    sets = []
    for name, path in zip(distinct_tails([_name_parts(root) for root in given]), given.values(), strict=True):
        problems: list[str] = []
        dataset = gather(path, {}, 1, problems)
        if dataset and dataset.cases and dataset.structures:
            sets.append(CaseSet(name, dataset.cases, dataset, [*problems, *dataset.notes], path))
        else:
            sets.append(CaseSet(name, find_unlabelled(path, structures), None, problems, path))
    return _with_label_names(sets, labels) if labels else sets


def _with_label_names(sets: Sequence[CaseSet], labels: Mapping[int, str]) -> list[CaseSet]:
    """Name the labels of each set that has all these values. Sets that have names are renamed only if all have."""
    labelled = {each.name: each.dataset for each in sets if each.dataset}
    if not labelled:
        raise GraftsegError("--label names the labels of a data set, and none of the data has labels. Leave it out.")
    unnamed = {name: dataset for name, dataset in labelled.items() if not all(s.name for s in dataset.structures)}
    named: dict[str, Dataset] = {}
    problems: list[str] = []
    for name, dataset in (unnamed or labelled).items():
        with collecting(problems):
            named[name] = dataset.named(labels)
    if not named:
        raise DataError(problems)
    return [replace(each, dataset=named.get(each.name, each.dataset)) for each in sets]


def _name_parts(root: Path) -> tuple[str, ...]:
    """Split a path into the parts that can name a set. A folder such as `test` or `images` stays with its parent."""
    *folders, name = root.parts[1:] or root.parts
    while folders and is_word(name.partition("/")[0], (*PART_NAMES, *IMAGE_WORDS)):
        name = f"{folders.pop()}/{name}"
    return *folders, name
