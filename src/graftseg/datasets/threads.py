"""Reading many files at once. Decoding releases the interpreter's lock, so threads are enough."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from graftseg.errors import DataError

Item = TypeVar("Item")
Result = TypeVar("Result")


def read_each(read: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result | DataError]:
    """Each item's result or its DataError, in order. Only `threads` items are read ahead of the caller."""

    def attempt(item: Item) -> Result | DataError:
        try:
            return read(item)
        except DataError as error:
            return DataError(error.problems)  # a fresh one, whose traceback keeps no pixels alive

    pending: deque[Future[Result | DataError]] = deque()
    with ThreadPoolExecutor(max(threads, 1)) as pool:
        for item in items:
            pending.append(pool.submit(attempt, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
