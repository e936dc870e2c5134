"""Faults that the user can mend. Each message names the file, what was found, and what to do."""

from collections.abc import Sequence


class GraftsegError(Exception):
    """Bad usage or bad input. Nothing has changed."""


class DataError(GraftsegError):
    """One or more problems with scans, labels or the way they are laid out."""

    def __init__(self, problems: str | Sequence[str]) -> None:
        self.problems = (problems,) if isinstance(problems, str) else tuple(problems)
        super().__init__("\n".join(self.problems))


class ModelError(GraftsegError):
    """The model folder is missing, damaged, busy or could not be written."""


class TrainingError(GraftsegError):
    """Training ran, and gave nothing fit to store."""
