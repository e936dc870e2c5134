"""Anatomical priors: a few statistics of each structure over an expert's cases. They hold no pixels."""

import math

from graftseg.config.base import Frozen, stored_as

USUALLY_PRESENT = 0.8
"""A structure is expected in every scan if at least this share of the cases had it."""

ORGAN_SCATTER = 0.9
"""The standard deviation of the natural log of size is below this for an organ, and above it for lesions."""

_REGULAR_SCATTER = 0.6


class Spread(Frozen):
    """The typical value of a measurement, and its standard deviation."""

    middle: float
    scatter: float


class Prior(Frozen):
    """One structure's statistics. Lengths are in millimetres or, in 2D images, in hundredths of the side."""

    model_config = stored_as(components="pieces", position="place")

    presence: float
    """The share of cases that have the structure."""
    components: int
    """Nine in ten of those cases have at most this many connected components."""
    log_size: Spread
    """The natural log of the volume."""
    position: tuple[Spread, Spread, Spread]
    """The position along Z, Y and X, relative to the other structures."""
    is_dark: bool
    """Whether the structure was often among the darkest things in its scans, as a lung is."""
    cut: tuple[float, float, float] | None = None
    """Along Z, Y and X, the share of cases in which the structure reached the edge of the scan."""
    log_thickness: Spread | None = None
    """The natural log of the thickness within a slice."""
    contacts: tuple[float, ...] = ()
    """The share of the surface that touched each of the expert's heads."""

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
        """Whether the structure's size varies so little that it cannot be a lesion."""
        return self.is_expected and self.log_size.scatter < _REGULAR_SCATTER

    @property
    def is_single(self) -> bool:
        return self.is_expected and self.components == 1
