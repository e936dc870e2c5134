"""Scans to learn from without labels. Masks that lie beside them, or are listed with them, are passed over."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from graftseg.datasets.case_list import read_case_list
from graftseg.datasets.cases import Case
from graftseg.datasets.folders import images_in
from graftseg.datasets.inputs import as_inputs, find_inputs
from graftseg.datasets.patients import infer_patients
from graftseg.datasets.structures import name_key
from graftseg.errors import DataError
from graftseg.scans import stem


def find_unlabelled(path: Path, structures: Collection[str]) -> list[Case]:
    """The cases in a folder, a CSV file or one scan's file. None has labels.

    A file that is named after one of `structures` is its mask.
    """
    problems: list[str] = []
    if path.suffix.lower() in (".csv", ".tsv"):
        cases = read_case_list(path, problems, with_labels=False)
    else:
        masks = set(map(name_key, structures))
        images = (
            [each for each in images_in(path, problems) if name_key(stem(each)) not in masks] if path.is_dir() else []
        )
        inputs = as_inputs(images) if path.is_dir() else find_inputs([path])
        if len(inputs) == 1 and len(inputs[0].paths) > 1:
            problems.append(
                f"{path}: its numbered files could be scans, or one scan's channels. List them in a CSV file."
            )
        cases = [Case(item.name, item.paths, ()) for item in inputs]
    if problems or not cases:
        raise DataError(problems or f"{path}: no scan found, apart from any masks. Give a folder of images.")
    patients = infer_patients([case.name for case in cases])
    return [replace(case, patient=case.patient or guess) for case, guess in zip(cases, patients, strict=True)]
