"""How long a command may take: wall time from its start, or a number of steps."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from graftseg.runtime.errors import GraftsegError


@dataclass(frozen=True)
class Budget:
    """With `steps`, the clock decides nothing, so a run repeats exactly. With neither, the plan picks a length."""

    minutes: float | None
    steps: int | None
    started: float = field(repr=False)

    def __post_init__(self) -> None:
        if self.minutes is not None and self.steps is not None:
            raise GraftsegError("Give --minutes or --steps, not both.")
        if self.minutes is not None and not 0 < self.minutes < math.inf:
            raise GraftsegError(f"--minutes is {self.minutes}. Give a number above 0.")
        if self.steps is not None and self.steps < 1:
            raise GraftsegError(f"--steps is {self.steps}. Give 1 or more.")

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self.started

    @property
    def left_s(self) -> float:
        return self.share_s(1) - self.elapsed_s

    def share_s(self, share: float) -> float:
        """Return the seconds in a share of the whole budget. With `steps`, that is infinite."""
        return math.inf if self.minutes is None else share * 60 * self.minutes

    def deadline(self, share: float) -> Callable[[], bool]:
        """Return a function that tells whether this share of the budget has passed since now."""
        until_s = self.elapsed_s + self.share_s(share)
        return lambda: self.elapsed_s > until_s


@dataclass
class Allowance:
    """Seconds that are set aside for work which is done a little at a time."""

    left_s: float

    @contextmanager
    def spending(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.left_s -= time.monotonic() - started
