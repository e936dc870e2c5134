"""Silence the warnings of pydicom and highdicom, which quote patients' names, dates and UIDs.

Neither has an option for one call. pydicom validates each element on first use, by a setting for the whole process,
and highdicom validates again what it copies. `warnings.catch_warnings` is thread-safe only if Python was started with
`-X context_aware_warnings`. Otherwise a filter is added for the length of the call, which matches in no other thread.
"""

import re
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class _ThreadPattern(threading.local):
    """A filter's module pattern, which matches nothing except in a thread that has set its own `match`.

    Matching runs no Python code, so no other thread can change the list of filters while it is being searched.
    """

    match: Any = re.compile("(?!)").match


@contextmanager
def without_warnings() -> Iterator[None]:
    """Ignore the warnings of pydicom and highdicom in this thread, and leave the process's filters as they were."""
    if sys.flags.context_aware_warnings:
        with warnings.catch_warnings(action="ignore"):
            yield
        return
    modules = _ThreadPattern()
    modules.match = re.compile(r"(pydicom|highdicom)\.").match
    filters: Any = warnings.filters
    filters.insert(0, entry := ("ignore", None, Warning, modules, 0))
    try:
        yield
    finally:
        vars(modules).clear()  # Another thread's `catch_warnings` may have copied the entry.
        if entry in filters:
            filters.remove(entry)
