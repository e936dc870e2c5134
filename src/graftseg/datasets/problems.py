"""Collect the problems of a data set, so that the user learns of all of them at once."""

from collections.abc import Iterator
from contextlib import contextmanager

from graftseg.runtime.errors import DataError


@contextmanager
def collecting(problems: list[str], prefix: str = "") -> Iterator[None]:
    """Catch a `DataError` that ends the block, and add each of its problems to `problems`, after `prefix`."""
    try:
        yield
    except DataError as error:
        problems.extend(prefix + problem for problem in error.problems)
