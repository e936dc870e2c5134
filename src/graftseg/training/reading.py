"""Reading a data set in an order that makes any first part of it a fair sample."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from graftseg.config.budget import Budget
from graftseg.datasets import Case, Dataset, Labels, check, open_dataset, read_each, split, survey
from graftseg.datasets.splits import SPLITS_FILE, has_given_split
from graftseg.evaluation.numbering import check_against_model
from graftseg.inference.predictor import Predictor
from graftseg.networks.cache import Library
from graftseg.runtime.errors import DataError
from graftseg.runtime.progress import Progress
from graftseg.scans import Scan
from graftseg.store.records import Expert
from graftseg.training.checkpoint import stamp

_HELD_OUT_EVERY = 9
_SEARCH_SHARE = 0.15  # of the budget, for finding a case of each structure
_READ_AHEAD = 2  # more would only hold more scans in memory, since they are prepared one at a time


@dataclass(frozen=True)
class Reader:
    """`cases` are shuffled, and the held-out ones are spread among the first, in case not all get read.

    It takes the first `needed` of them to show every structure.
    """

    dataset: Dataset
    cases: tuple[Case, ...]
    held_out: frozenset[Case]
    threads: int
    needed: int = 0

    @classmethod
    def open(cls, path: Path, names: Mapping[int, str], threads: int) -> Reader:
        try:
            dataset = open_dataset(path, names, threads)
            parts = split(dataset)
        except DataError as error:  # the problems inside the files are listed along with these
            raise DataError(check(path, names, threads=threads).problems or error.problems) from error
        places = {case: index for index, case in enumerate(shuffled(parts.train))}
        places |= {case: (index + 1) * _HELD_OUT_EVERY for index, case in enumerate(shuffled(parts.validation))}
        cases = tuple(sorted(places, key=places.__getitem__))
        return cls(dataset, cases, frozenset(parts.validation), min(threads, _READ_AHEAD))

    def with_labelled_structures(self, budget: Budget, progress: Progress) -> Reader:
        """Without the structures that no training case labels, and with a case of each of the others first.

        A patient who was held out automatically, and alone has a structure, is no longer held out.
        """
        dataset = self.dataset
        spare = [] if has_given_split(dataset) else [case for case in self.cases if case in self.held_out]
        candidates, until_s = [*self.training_cases, *spare], time.monotonic() + budget.share_s(_SEARCH_SHARE)
        missing, first, searched = set(dataset.structures), [], 0
        for case, found in zip(candidates, read_each(dataset.labelled_in, candidates, self.threads), strict=True):
            searched += 1
            if not isinstance(found, DataError) and found & missing:  # `read` reports a bad case
                missing -= found
                first.append(case)
            if not missing or (first and time.monotonic() > until_s):
                break
        if not first:
            problems = survey(dataset, threads=self.threads).problems
            raise DataError(problems or f"{dataset.root}: no training case in {SPLITS_FILE} has a labelled voxel.")
        if missing:
            names = ", ".join(str(structure) for structure in dataset.structures if structure in missing)
            progress.say(
                f"Left out, since no training case labels it: {names}. It can be learned later from other data."
                if searched == len(candidates)
                else f"Left out, since none of the {searched} cases that there was time to search labels it: {names}. "
                "More --minutes would search the rest."
            )
        patients = {case.patient for case in first if case in self.held_out}
        return Reader(
            replace(dataset, structures=tuple(each for each in dataset.structures if each not in missing)),
            tuple(dict.fromkeys([*first, *self.cases])),
            frozenset(case for case in self.held_out if case.patient not in patients),
            self.threads,
            len(first),
        )

    def check_numbering(self, names: Sequence[str], replaced: Expert, library: Library) -> None:
        """Raise GraftsegError if unnamed labels, taken for `names`, are other structures of the replaced expert."""
        check_against_model(replace(self.dataset, cases=self.cases), names, Predictor(library, replaced.name))

    def teaches(self, case: Case) -> bool:
        """Held-out cases do once they have been scored, unless the user's own split holds them out."""
        return case not in self.held_out or not has_given_split(self.dataset)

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
