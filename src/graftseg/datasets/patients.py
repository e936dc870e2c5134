"""Infer from the names of cases which of them come from one patient.

Splitting a patient between training and validation inflates the score, whereas grouping too much costs nothing while
enough groups remain. A doubtful grouping is therefore used if it leaves `MIN_PATIENTS` groups.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from graftseg.datasets.cases import Case
from graftseg.datasets.filenames import file_key

MIN_PATIENTS = 5

_PATIENT = re.compile(r"(.*?(?<![a-z])(?:(?:patient|pat|pt|subject|subj)[\s._-]?\d+|sub-[a-z0-9]+))(?![a-z0-9])")
_REPEAT = re.compile(
    r"(.+?)(?:[\s._-]+|(?<=\d))"
    r"(?:(?:frame|slice|scan|visit|session|ses|series|study|phase|time|timepoint|tp|run|view|patch|tile|aug)"
    r"[\s._-]?\d+|ed|es|left|right|od|os)(?![a-z0-9])"
)
_NUMBERED = re.compile(r"\d(?<!(?<![a-z])t[12])(?!d(?![a-z]))")  # The digits of T1, T2, 2D and 3D do not count.
_NUMBER_END = re.compile(r"\d(?=[\s._(-]|[a-z]$)")


def with_patients(cases: Sequence[Case]) -> list[Case]:
    """Give each case that has no patient the one that its name suggests."""
    inferred = infer_patients([case.name for case in cases])
    return [replace(case, patient=case.patient or guess) for case, guess in zip(cases, inferred, strict=True)]


def infer_patients(names: Sequence[str]) -> list[str]:
    """Return a patient for each case name."""
    patients = [_stated(file_key(name)) for name in names]
    readings = [[_before_repeat(patient) for patient in patients]]
    readings += [[_through_number(patient, count) for patient in patients] for count in (1, 2, 3)]
    for guesses in readings:
        if MIN_PATIENTS <= len(set(guesses)) < len(set(patients)):
            return guesses
    return patients


def _stated(name: str) -> str:
    """Return the patient that a name states, as `patient03_x` does, or a number before `_slice07` or `_scan1`."""
    if match := _PATIENT.match(name):
        return match[1]
    prefix = _before_repeat(name)
    return prefix if _NUMBERED.search(prefix) else name


def _before_repeat(name: str) -> str:
    match = _REPEAT.match(name)
    return match[1] if match else name


def _through_number(name: str, count: int) -> str:
    """Return a name up to the end of its `count`th number, since `003_12` may be patient `003`."""
    ends = [match.end() for match in _NUMBER_END.finditer(name)]
    return name[: ends[count - 1]] if len(ends) >= count else name
