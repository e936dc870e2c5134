"""The cases of a training run, in an order that makes any first part of them a fair sample."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from graftseg.config.budget import Budget
from graftseg.config.training import ReadingSettings
from graftseg.datasets import Case, Dataset, Labels, check, open_dataset, read_each, split, survey
from graftseg.datasets.inputs import MAX_CHANNEL_FILES
from graftseg.datasets.splits import SPLITS_FILE, has_given_split
from graftseg.runtime.errors import DataError, collecting
from graftseg.runtime.progress import Progress
from graftseg.scans import Scan, files_of, read_scan
from graftseg.transforms.label_codes import EncodedLabels

_READ_AHEAD = 2  # more would only hold more scans in memory, since they are prepared one at a time


Visit = Callable[[Case, Scan, EncodedLabels | None], None]
"""Takes a case, its scan and its labels, which are dense, sparse where some voxels are unknown, or absent (None)."""


@dataclass(frozen=True, kw_only=True)
class Cases:
    """Shuffled cases without labels. `LabelledCases` adds the labels.

    The `held_out` cases are spread among the first, since there may not be time to read all. The first `needed` cases
    together hold every structure.
    """

    cases: tuple[Case, ...]
    settings: ReadingSettings
    threads: int
    held_out: frozenset[Case] = frozenset()
    needed: int = 0

    @property
    def training_cases(self) -> list[Case]:
        return [case for case in self.cases if case not in self.held_out]

    @property
    def identity(self) -> object:
        """A value that changes when the data does. It has the files' sizes and times, as hashing takes too long."""
        sources = (source for case in self.cases for source in (*case.images, *case.labels))
        files = {path.resolve(): path.stat() for source in sources for path in files_of(source) if path.exists()}
        stamps = [(path, status.st_size, status.st_mtime_ns) for path, status in files.items()]
        return [case.name for case in self.training_cases], stamps

    def is_trained_on(self, case: Case) -> bool:
        return True

    def read(self, cases: Sequence[Case], visit: Visit, enough: Callable[[], bool] = lambda: False) -> None:
        """Visit cases until there are `enough`. After a bad case the rest are read too, to list every problem."""
        problems: list[str] = []

        def visit_or_note(case: Case, scan: Scan, labels: EncodedLabels | None) -> None:
            with collecting(problems, prefix=f"{case.images[0]}: "):
                visit(case, scan, labels)

        if problems := [*self._visit(cases, visit_or_note, lambda: not problems and enough()), *problems]:
            raise DataError(problems)

    def _visit(self, cases: Sequence[Case], visit: Visit, enough: Callable[[], bool]) -> Sequence[str]:
        """Visit the cases, and return the problems in their files. A long fourth axis gives a few time frames."""
        problems: list[str] = []
        scans = read_each(lambda case: read_scan(case.images), cases, min(self.threads, _READ_AHEAD))
        for case, scan in zip(cases, scans, strict=True):
            if isinstance(scan, DataError):
                problems.extend(scan.problems)
            elif not problems:
                frames = scan.frames() if len(scan.pixels) > MAX_CHANNEL_FILES else [replace(scan, may_be_time=False)]
                count = min(self.settings.unlabelled_frames, len(frames))
                for index in range(count):
                    visit(case, frames[len(frames) * index // count], None)
                if enough():
                    break
        return problems


@dataclass(frozen=True, kw_only=True)
class LabelledCases(Cases):
    """The cases of a labelled data set."""

    dataset: Dataset

    @classmethod
    def open(cls, path: Path, names: Mapping[int, str], settings: ReadingSettings, threads: int) -> Self:
        """Open, split and shuffle a data set. `names` name its structures by their value in the masks."""
        try:
            dataset = open_dataset(path, names, threads)
            parts = split(dataset, share=settings.held_out_share, most_patients=settings.most_held_out)
        except DataError as error:  # the problems inside the files are listed along with these
            raise DataError(check(path, names, threads=threads).problems or error.problems) from error
        threads = min(threads, _READ_AHEAD)
        positions = {case: index for index, case in enumerate(shuffled(parts.train))}
        positions |= {case: n * settings.held_out_every for n, case in enumerate(shuffled(parts.validation), 1)}
        cases, held_out = tuple(sorted(positions, key=positions.__getitem__)), frozenset(parts.validation)
        return cls(dataset=dataset, cases=cases, held_out=held_out, settings=settings, threads=threads)

    def with_labelled_structures(self, budget: Budget, progress: Progress) -> Self:
        """Drop the structures that no training case labels, and move a case of each of the others to the front.

        If only a patient who was held out automatically has a structure, that patient is no longer held out.
        """
        dataset = self.dataset
        held_out = [] if has_given_split(dataset) else [case for case in self.cases if case in self.held_out]
        candidates, is_late = self.training_cases + held_out, budget.deadline(self.settings.search_share)
        missing, first, searched = set(dataset.structures), [], 0
        for case, found in zip(candidates, read_each(dataset.labelled_in, candidates, self.threads), strict=True):
            searched += 1
            if not isinstance(found, DataError) and found & missing:  # `read` reports a bad case
                missing -= found
                first.append(case)
            if not missing or (first and is_late()):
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
        return replace(
            self,
            dataset=replace(dataset, structures=tuple(each for each in dataset.structures if each not in missing)),
            cases=tuple(dict.fromkeys([*first, *self.cases])),
            held_out=frozenset(case for case in self.held_out if case.patient not in patients),
            needed=len(first),
        )

    def is_trained_on(self, case: Case) -> bool:
        """Return whether a case is ever trained on. Only the validation cases of the user's own split never are."""
        return case not in self.held_out or not has_given_split(self.dataset)

    def _visit(self, cases: Sequence[Case], visit: Visit, enough: Callable[[], bool]) -> Sequence[str]:
        def visit_encoded(case: Case, scan: Scan, labels: Labels) -> None:
            visit(case, scan, EncodedLabels.of(labels, self.dataset.structures))

        found = survey(replace(self.dataset, cases=tuple(cases)), visit_encoded, self.threads, enough).problems
        return found and (survey(self.dataset, threads=self.threads).problems or found)


def shuffled(cases: Sequence[Case]) -> list[Case]:
    """Shuffle cases, with every patient's first case before any patient's second."""
    seen: Counter[str] = Counter()
    rounds = {}
    for index in np.random.default_rng(0).permutation(len(cases)).tolist():
        rounds[cases[index]] = seen[cases[index].patient]
        seen[cases[index].patient] += 1
    return sorted(rounds, key=rounds.__getitem__)
