"""Predicted structures, held against what the training labels showed of their size and place."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from graftseg.scans.writing import CERTAIN
from graftseg.store.priors import Prior

_USUAL_SCATTERS = 1.5  # within which a size or a place is as good as any
_RARE_SCATTERS = 3.0
_FRAGMENT = 0.25  # of an organ's usual size, at most
_CONFIDENT, _SURE = 0.86, 0.93
_PLACE_SLACK = 0.15  # of an organ's diameter
_OFTEN_CUT, _SOMETIMES_CUT = 0.33, 0.12  # shares of the training cases
_TUBE = 4.0  # usual length over diameter
_SPANS_SCAN = 0.6


@dataclass(frozen=True)
class Measurement:
    """One predicted structure. Lengths are as in its `prior`, and arrays are along Z, Y and X.

    `centre` and `extent` are its box's, and `sections` are its median cross-sections. `touches` says along which axes
    it reaches the edge of the scan, whose sides are `scan_extent`. `confidence` is its mean probability.
    """

    prior: Prior | None
    size: float
    centre: NDArray[np.float64]
    extent: NDArray[np.float64]
    sections: NDArray[np.float64]
    touches: NDArray[np.bool_]
    scan_extent: NDArray[np.float64]
    confidence: float

    @classmethod
    def of(
        cls,
        mask: NDArray[np.bool_],
        box: tuple[slice, ...],
        confidence: NDArray[np.uint8],
        spacing: NDArray[np.float64],
        prior: Prior | None,
    ) -> Measurement:
        """`mask` fills `box` of the scan, and `confidence` covers the whole scan."""
        shape, (start, stop) = np.array(confidence.shape), np.array([(side.start, side.stop) for side in box]).T
        by_column = np.count_nonzero(mask, 0)
        counts = np.count_nonzero(mask, (1, 2)), by_column.sum(1), by_column.sum(0)
        return cls(
            prior,
            float(by_column.sum() * spacing.prod()),
            (start + stop) / 2 * spacing,
            (stop - start) * spacing,
            np.array([np.median(each[each > 0]) for each in counts]) * spacing.prod() / spacing,
            ((start == 0) | (stop == shape)) & (shape > 1),
            shape * spacing,
            float(confidence[box][mask].mean()) / CERTAIN,
        )

    @property
    def size_score(self) -> float:
        """By how many standard deviations it is larger than usual."""
        return (math.log(self.size) - self.prior.log_size.middle) / self.prior.log_size.scatter if self.prior else 0.0

    @property
    def is_fragment(self) -> bool:
        """Whether it is far too small to be the whole structure."""
        return bool(self.prior and self.size_score < -_RARE_SCATTERS and self.size < _FRAGMENT * self.prior.size)

    @property
    def is_confident(self) -> bool:
        return self.confidence >= _CONFIDENT

    def is_truncated(self, usual_length: float | None = None) -> bool:
        """Whether the scan's edge cuts it, where the training scans held it whole.

        A prior that does not say how often they cut it leaves the shape to go by. A tube such as the aorta runs out
        of any scan, and so does what fills most of a scan of the `usual_length`, as a heart does a cine stack.
        """
        prior = self.prior
        if prior and prior.cut:
            limit = _OFTEN_CUT if self.size_score < -1 else _SOMETIMES_CUT
            return bool((self.touches & np.less(prior.cut, limit)).any())
        if not (prior and prior.is_organ):
            return False
        diameters = 2 * np.sqrt(self.sections / math.pi)
        is_tube = (prior.size / self.sections > _TUBE * diameters) & (self.extent > 1.5 * diameters)
        spans = self.extent > _SPANS_SCAN * (usual_length or self.scan_extent)
        return bool((self.touches & ~is_tube & ~spans).any())

    @property
    def fit(self) -> float:
        """From 0 to 1: how sure the network is of it, and how usual its size is."""
        excess = max(abs(self.size_score) - _USUAL_SCATTERS, 0) * (self.prior.log_size.scatter if self.prior else 0)
        return math.exp(-1.5 * excess) * min(max((self.confidence - 0.5) / (_SURE - 0.5), 0), 1)


Measurements = Mapping[str, Measurement]
"""By name, for the structures that were found."""


def outside_scan(measurements: Measurements, organs: Mapping[str, Prior]) -> list[str]:
    """The organs that were found although they lie outside the scan.

    Where a scan holds an organ, the clean-up removes what merely resembles it. In a scan of only a part of the anatomy,
    such a false positive is all there is. It is far too small, and either uncertain or not continued beyond the edge.
    """
    scarce = [name for name in organs if name not in measurements or measurements[name].is_fragment]
    is_cut = any(measurements[name].is_truncated() for name in organs if name in measurements)
    if not (scarce and (is_cut or max(organs, key=lambda name: organs[name].size) in scarce)):
        return []
    found = {name: measurements[name] for name in scarce if name in measurements}
    return [name for name, measurement in found.items() if not (measurement.is_confident and measurement.touches.any())]


def anatomical_fit(measurements: Measurements, organs: Mapping[str, Prior], mirrored: Collection[int] = ()) -> float:
    """From 0 to 1: how well the organs were found, at their usual sizes and in their usual arrangement.

    With `mirrored`, it is as if the scan ran the other way along those axes.
    """
    fits = place_fits(measurements, organs, mirrored)
    return fmean(measurements[name].fit * fits[name] if name in fits else 0.0 for name in organs)


def place_fits(
    measurements: Measurements, organs: Mapping[str, Prior], mirrored: Collection[int] = ()
) -> dict[str, float]:
    """For each organ that was found, from 0 to 1: how well it lies among the others."""
    names = [name for name in organs if name in measurements]
    if not names:
        return {}
    signs = np.where([axis in mirrored for axis in range(3)], -1, 1)
    # Each organ says where the body lies. Along an axis on which it is cut, its centre says little.
    origins = np.array([signs * measurements[n].centre - [along.middle for along in organs[n].place] for n in names])
    scatters = np.array(
        [
            np.hypot(
                [along.scatter for along in organs[name].place],
                (_PLACE_SLACK + 0.5 * measurements[name].touches) * organs[name].size ** (1 / 3),
            )
            for name in names
        ]
    )
    weights = np.array([[measurements[name].fit + 1e-6] for name in names]) / scatters**2
    residuals = (origins - (origins * weights).sum(0) / weights.sum(0)) / scatters
    excess = (np.abs(residuals) - _USUAL_SCATTERS).clip(0)
    return dict(zip(names, np.exp(-0.5 * (excess**2).sum(1)).tolist(), strict=True))
