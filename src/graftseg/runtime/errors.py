"""Errors that the user can fix. Each message names the file, what was found, and what to do."""

import os
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from graftseg.runtime.terminal import printable

TRACEBACK = "GRAFTSEG_TRACEBACK"
"""The environment variable that asks for tracebacks."""

# Torch's CPU allocator, CUDA's libraries and ITK raise a plain RuntimeError, so only the text tells.
_OUT_OF_MEMORY = re.compile(
    r"out ?of ?memory|(can't|cannot|failed to) allocate|not enough memory|bad_alloc|alloc_failed", re.IGNORECASE
)


class GraftsegError(Exception):
    """Bad usage or bad input. Nothing has changed."""

    def __str__(self) -> str:
        return printable(super().__str__())


class DataError(GraftsegError):
    """One or more problems with scans, labels or the way they are laid out."""

    def __init__(self, problems: str | Sequence[str]) -> None:
        self.problems = (problems,) if isinstance(problems, str) else tuple(problems)
        super().__init__("\n".join(self.problems))

    def __str__(self) -> str:
        return "\n".join(map(printable, self.problems))


class ModelError(GraftsegError):
    """The model folder is missing, damaged, busy or could not be written."""


class TrainingError(GraftsegError):
    """Training ran, and its result was not good enough to store."""


class CancelledError(GraftsegError):
    """The caller cancelled the work. The same call later goes on from the last checkpoint."""


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def explain(error: Exception) -> str:
    """Describe in one line an error that is not a `GraftsegError`."""
    if is_out_of_memory(error):
        return "out of memory. Close other programs, crop or split large scans, or use a machine with more memory."
    what = ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]]).rstrip(".")
    return printable(f"unexpected {what}. Set {TRACEBACK}=1 for the traceback.")


def print_traceback_if_asked(error: Exception) -> None:
    if os.environ.get(TRACEBACK, "0") not in ("", "0"):
        lines = "".join(traceback.format_exception(error)).splitlines()
        print(*map(printable, lines), sep="\n", file=sys.stderr)


@contextmanager
def as_data_error(source: object) -> Iterator[None]:
    """Wrap the work on one scan. Any unexpected error becomes that scan's `DataError`, so that a batch goes on."""
    try:
        yield
    except GraftsegError:
        raise
    except Exception as error:
        print_traceback_if_asked(error)
        raise DataError(f"{source}: {explain(error)}") from error


@contextmanager
def collecting(problems: list[str], prefix: str = "") -> Iterator[None]:
    """Catch a `DataError` that ends the block, and add each of its problems to `problems`, after `prefix`."""
    try:
        yield
    except DataError as error:
        problems.extend(prefix + problem for problem in error.problems)
