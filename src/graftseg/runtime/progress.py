"""Progress reports: a bar on a terminal, plain lines elsewhere, and an optional callback. Text goes to stderr."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta

from graftseg.runtime.errors import CancelledError
from graftseg.runtime.terminal import escaping_output, printable, unescaped

Update = Callable[[float, str], None]
"""Takes the share of the work that is done, from 0 to 1, and a short status."""

_LINE_EVERY_S = 15
_BAR = threading.Lock()


ProgressCallback = Callable[[str, float, str], object]
"""Takes the title of the current stage, the share of that stage that is done, and a short status."""


@dataclass(frozen=True)
class Progress:
    """Each update of a task goes to the display and to `callback`. Once `cancel` is set, the next update raises."""

    quiet: bool = False
    callback: ProgressCallback | None = None
    cancel: threading.Event | None = None

    def stop_if_cancelled(self) -> None:
        if self.cancel and self.cancel.is_set():
            raise CancelledError("Cancelled. The model is as it was.")

    def say(self, *lines: str) -> None:
        if not self.quiet:
            print(*map(printable, lines), sep="\n", file=sys.stderr, flush=True)

    @contextmanager
    def task(self, title: str) -> Iterator[Update]:
        started = time.monotonic()

        def update(done: float, status: str) -> None:
            left = timedelta(seconds=round((time.monotonic() - started) * (1 - done) / max(done, 1e-6)))
            show(done, f"{done:4.0%}  {left if done else '?'} left  {status}")
            if self.callback:
                self.callback(title, done, status)
            self.stop_if_cancelled()

        # A bar replaces the process's streams while it shows, so only one thread at a time may have one.
        has_bar = not self.quiet and sys.stderr.isatty() and _BAR.acquire(blocking=False)
        with ExitStack() as stack:
            if has_bar:
                stack.callback(_BAR.release)
            show = stack.enter_context((self._bar if has_bar else self._lines)(title))
            yield update

    @contextmanager
    def _lines(self, title: str) -> Iterator[Update]:
        last = time.monotonic()

        def show(_: float, text: str) -> None:
            nonlocal last
            if time.monotonic() - last >= _LINE_EVERY_S:
                last = time.monotonic()
                self.say(f"{title} {text}")

        yield show

    @contextmanager
    def _bar(self, title: str) -> Iterator[Update]:
        from rich import progress
        from rich.console import Console

        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=20),
            progress.TextColumn("{task.fields[text]}", markup=False),
        )
        console = Console(file=unescaped(sys.stderr))
        bar = progress.Progress(*columns, console=console, transient=True, refresh_per_second=2)
        with bar, escaping_output():  # the bar puts streams of its own in place while it shows
            task = bar.add_task(printable(title), total=1, text="")
            yield lambda done, text: bar.update(task, completed=done, text=printable(text))
