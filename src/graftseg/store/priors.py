"""What an expert remembers of its structures' anatomy: a few statistics over its cases, and no pixels."""

import math

from graftseg.config.base import Frozen, stored_as

USUALLY_PRESENT = 0.8
ORGAN_SCATTER = 0.9
"""Of the natural log of size. An organ varies less, and lesions more."""

_REGULAR_SCATTER = 0.6


class Spread(Frozen):
    middle: float
    scatter: float


class Prior(Frozen):
    """Lengths are in millimetres or, in pictures, in hundredths of the side.

    `presence` is the share of cases that have the structure, and nine in ten of those have at most `pieces`.
    `log_size` is the natural log of its volume. `place`, along Z, Y and X, is relative to the other structures.
    One that `is_dark` was often among the darkest things in its scans, as a lung is.
    `cut` has, along Z, Y and X, the share of cases in which it reached the edge of the scan. `log_thickness` is
    within a slice, and `contacts` has the share of its surface that lay against each of its expert's heads.
    """

    model_config = stored_as(components="pieces")

    presence: float
    components: int
    log_size: Spread
    place: tuple[Spread, Spread, Spread]
    is_dark: bool
    cut: tuple[float, float, float] | None = None
    log_thickness: Spread | None = None
    contacts: tuple[float, ...] = ()

    @property
    def size(self) -> float:
        return math.exp(self.log_size.middle)

    @property
    def is_expected(self) -> bool:
        return self.presence >= USUALLY_PRESENT

    @property
    def is_organ(self) -> bool:
        return self.is_expected and self.log_size.scatter < ORGAN_SCATTER

    @property
    def is_regular(self) -> bool:
        """Whether its size varies so little that it cannot be a lesion."""
        return self.is_expected and self.log_size.scatter < _REGULAR_SCATTER

    @property
    def is_single(self) -> bool:
        return self.is_expected and self.components == 1
