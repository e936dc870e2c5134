"""Find scans to learn from without labels. Masks that lie beside them, or are listed with them, are skipped."""

from collections.abc import Collection
from pathlib import Path

from graftseg.datasets.case_list import read_case_list
from graftseg.datasets.cases import Case
from graftseg.datasets.folders import images_in
from graftseg.datasets.inputs import Input, as_inputs, find_inputs
from graftseg.datasets.patients import with_patients
from graftseg.labels.names import name_key
from graftseg.runtime.errors import DataError
from graftseg.scans import stem


def find_unlabelled(path: Path, structures: Collection[str]) -> list[Case]:
    """Return the cases in a folder, a CSV file or one scan's file, without labels.

    A file that is named after one of `structures` counts as a mask, and is skipped.
    """
    problems: list[str] = []
    if path.suffix.lower() in (".csv", ".tsv"):
        cases = read_case_list(path, problems, with_labels=False)
    else:
        inputs = _images_under(path, structures, problems) if path.is_dir() else find_inputs([path])
        if len(inputs) == 1 and len(inputs[0].paths) > 1:
            problems.append(
                f"{path}: its numbered files could be scans, or one scan's channels. List them in a CSV file."
            )
        cases = [Case(item.name, item.paths, ()) for item in inputs]
    if problems or not cases:
        raise DataError(problems or f"{path}: no scan found, apart from any masks. Give a folder of images.")
    return with_patients(cases)


def _images_under(folder: Path, structures: Collection[str], problems: list[str]) -> list[Input]:
    masks = set(map(name_key, structures))
    return as_inputs([each for each in images_in(folder, problems) if name_key(stem(each)) not in masks])
