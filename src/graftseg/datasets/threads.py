"""Read many files at once. Decoding releases the interpreter's lock, so threads are enough."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

from graftseg.runtime.errors import DataError, as_data_error
from graftseg.scans import Scan

_LARGE_BYTES = 2**28


def read_each[Item, Result](
    read: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Generator[Result | DataError]:
    """Yield each item's result or its `DataError`, in order. Any unexpected exception becomes such an error too.

    To bound memory, only `threads` items are read ahead of the caller, and none after a large scan.
    """

    def attempt(item: Item) -> Result | DataError:
        try:
            with as_data_error(getattr(item, "name", item)):
                return read(item)
        except DataError as error:
            return DataError(error.problems)  # A new error has no traceback that keeps pixels in memory.

    pending: deque[Future[Result | DataError]] = deque()
    waiting = iter(items)
    with ThreadPoolExecutor(max(threads, 1)) as pool:
        while True:
            pending.extend(pool.submit(attempt, item) for item in islice(waiting, not pending))
            if not pending:
                return
            ahead = 0 if _is_large(pending[0].result()) else max(threads + 1 - len(pending), 0)
            pending.extend(pool.submit(attempt, item) for item in islice(waiting, ahead))
            yield pending.popleft().result()


def _is_large(result: object) -> bool:
    parts = result if isinstance(result, tuple) else (result,)
    return any(isinstance(part, Scan) and part.pixels.nbytes > _LARGE_BYTES for part in parts)
