"""Reading a data set in an order that makes any first part of it a fair sample."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from graftseg.datasets import Case, Dataset, Labels, check, open_dataset, split, survey
from graftseg.errors import DataError
from graftseg.scans import Scan
from graftseg.training.checkpoint import stamp

_HELD_OUT_EVERY = 9
_READ_AHEAD = 2  # more would only hold more scans in memory, since they are prepared one at a time


@dataclass(frozen=True)
class Reader:
    """`cases` are shuffled, and the held-out ones are spread among the first, in case not all get read."""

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
        places = {case: index for index, case in enumerate(shuffled(parts.train))}
        places |= {case: (index + 1) * _HELD_OUT_EVERY for index, case in enumerate(shuffled(parts.validation))}
        cases = tuple(sorted(places, key=places.__getitem__))
        return cls(dataset, cases, frozenset(parts.validation), min(threads, _READ_AHEAD))

    @property
    def training_cases(self) -> list[Case]:
        return [case for case in self.cases if case not in self.held_out]

    @property
    def identity(self) -> object:
        """Changes when the data does."""
        sources = (source for case in self.cases for source in (*case.images, *case.labels))
        return [str(each) for each in self.dataset.structures], [c.name for c in self.training_cases], stamp(sources)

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


def shuffled(cases: Sequence[Case]) -> list[Case]:
    """With each patient's first case before anyone's second."""
    seen: Counter[str] = Counter()
    turns = {}
    for index in np.random.default_rng(0).permutation(len(cases)):
        turns[cases[index]] = seen[cases[index].patient]
        seen[cases[index].patient] += 1
    return sorted(turns, key=turns.__getitem__)
