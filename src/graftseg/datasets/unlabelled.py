"""Scans to learn from without labels. Masks that lie beside them, or are listed with them, are passed over."""

from dataclasses import replace
from pathlib import Path

from graftseg.datasets.case_list import read_case_list
from graftseg.datasets.cases import Case
from graftseg.datasets.folders import images_in
from graftseg.datasets.inputs import as_inputs, find_inputs
from graftseg.datasets.patients import infer_patients
from graftseg.errors import DataError


def find_unlabelled(path: Path) -> list[Case]:
    """The cases in a folder, a CSV file or one scan's file. None has labels."""
    problems: list[str] = []
    if path.suffix.lower() in (".csv", ".tsv"):
        cases = read_case_list(path, problems, with_labels=False)
    else:
        inputs = as_inputs(images_in(path, problems)) if path.is_dir() else find_inputs([path])
        cases = [Case(item.name, item.paths, ()) for item in inputs]
    if problems or not cases:
        raise DataError(problems or f"{path}: no scan found, apart from any masks. Give a folder of images.")
    patients = infer_patients([case.name for case in cases])
    return [replace(case, patient=case.patient or guess) for case, guess in zip(cases, patients, strict=True)]
