"""Reading a data set in an order that makes any first part of it a fair sample."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from graftseg.datasets import Case, Dataset, Labels, check, open_dataset, split, survey
from graftseg.errors import DataError
from graftseg.scans import Scan

_READ_AHEAD = 2  # more would only hold more scans in memory, since they are prepared one at a time


@dataclass(frozen=True)
class Reader:
    """`cases` are shuffled, with each patient's first before anyone's second."""

    dataset: Dataset
    cases: tuple[Case, ...]
    held_out: frozenset[Case]
    threads: int

    @classmethod
    def open(cls, path: Path, names: Mapping[int, str], threads: int) -> "Reader":
        try:
            dataset = open_dataset(path, names, threads)
            parts = split(dataset)
        except DataError as error:  # the problems inside the files are listed along with these
            raise DataError(check(path, names, threads=threads).problems or error.problems) from error
        cases = [*parts.train, *parts.validation]
        seen: Counter[str] = Counter()
        turns = {}
        for index in np.random.default_rng(0).permutation(len(cases)):
            turns[cases[index]] = seen[cases[index].patient]
            seen[cases[index].patient] += 1
        return cls(
            dataset, tuple(sorted(turns, key=turns.__getitem__)), frozenset(parts.validation), min(threads, _READ_AHEAD)
        )

    @property
    def training_cases(self) -> list[Case]:
        return [case for case in self.cases if case not in self.held_out]

    def read(
        self, cases: Sequence[Case], visit: Callable[[Case, Scan, Labels], None], enough: Callable[[], bool]
    ) -> None:
        """Visit cases until there are `enough`. One bad case has the whole set checked, to list them all."""
        problems = []

        def visit_case(case: Case, scan: Scan, labels: Labels) -> None:
            try:
                visit(case, scan, labels)
            except DataError as error:
                problems.append(f"{case.images[0]}: {error}")

        found = survey(replace(self.dataset, cases=tuple(cases)), visit_case, self.threads, enough)
        if found.problems or problems:
            raise DataError([*(survey(self.dataset, threads=self.threads).problems or found.problems), *problems])
