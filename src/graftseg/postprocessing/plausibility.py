"""Comparing predicted structures with their priors: the sizes and positions that the training labels had."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from graftseg.config.prediction import Plausibility
from graftseg.scans.writing import PROBABILITY_SCALE
from graftseg.store.priors import Prior


@dataclass(frozen=True)
class Measurement:
    """The measurements of one predicted structure. Lengths are as in its `prior`, and arrays are along Z, Y and X.

    `centre` and `extent` are those of its bounding box, and `sections` are its median cross-sections. `touches` says
    along which axes it reaches the edge of the scan, whose sides are `scan_extent`. `confidence` is its mean
    probability.
    """

    prior: Prior | None
    size: float
    centre: NDArray[np.float64]
    extent: NDArray[np.float64]
    sections: NDArray[np.float64]
    touches: NDArray[np.bool_]
    scan_extent: NDArray[np.float64]
    confidence: float
    settings: Plausibility

    @classmethod
    def of(
        cls,
        mask: NDArray[np.bool_],
        box: tuple[slice, ...],
        confidence: NDArray[np.uint8],
        spacing: NDArray[np.float64],
        prior: Prior | None,
        settings: Plausibility,
    ) -> Measurement:
        """Measure a `mask` that fills `box` of the scan. `confidence` covers the whole scan."""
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
            float(confidence[box][mask].mean()) / PROBABILITY_SCALE,
            settings,
        )

    @property
    def size_score(self) -> float:
        """The number of standard deviations by which the structure is larger than usual."""
        return (math.log(self.size) - self.prior.log_size.middle) / self.prior.log_size.scatter if self.prior else 0.0

    @property
    def is_fragment(self) -> bool:
        """Whether the prediction is far too small to be the whole structure."""
        is_rare = self.size_score < -self.settings.fragment_deviations
        return bool(self.prior and is_rare and self.size < self.settings.fragment_share * self.prior.size)

    @property
    def is_confident(self) -> bool:
        return self.confidence >= self.settings.confident_probability

    def is_truncated(self, usual_length: float | None = None) -> bool:
        """Return whether the scan's edge cuts the structure, although the training scans held it whole.

        If the prior does not say how often they cut it, its shape decides. A tube such as the aorta runs out of any
        scan. So does a structure that fills most of a scan of the `usual_length`, as the heart does in a cine stack.
        """
        prior, settings = self.prior, self.settings
        if prior and prior.cut:
            limit = settings.truncated_share_if_small if self.size_score < -1 else settings.truncated_share
            return bool((self.touches & np.less(prior.cut, limit)).any())
        if not (prior and prior.is_organ):
            return False
        diameters = 2 * np.sqrt(self.sections / math.pi)
        is_tube = (prior.size / self.sections > settings.tube_diameters * diameters) & (self.extent > 1.5 * diameters)
        spans = self.extent > settings.spanning_share * (usual_length or self.scan_extent)
        return bool((self.touches & ~is_tube & ~spans).any())

    @property
    def fit(self) -> float:
        """A score from 0 to 1 for how confidently the structure was found, and how usual its size is."""
        deviations = max(abs(self.size_score) - self.settings.usual_deviations, 0)
        excess = deviations * (self.prior.log_size.scatter if self.prior else 0)
        certainty = (self.confidence - 0.5) / (self.settings.full_fit_probability - 0.5)
        return math.exp(-1.5 * excess) * min(max(certainty, 0), 1)


Measurements = Mapping[str, Measurement]
"""The measurements of the structures that were found, by name."""


def outside_scan(measurements: Measurements, organs: Mapping[str, Prior]) -> list[str]:
    """Return the organs that were found although they lie outside the scan.

    Where a scan contains an organ, the clean-up removes smaller components that resemble it. In a scan of only a part
    of the anatomy, such a false positive is the largest component. It is far too small, and it is either uncertain or
    does not reach the scan's edge.
    """
    scarce = [name for name in organs if name not in measurements or measurements[name].is_fragment]
    is_partial = any(measurements[name].is_truncated() for name in organs if name in measurements)
    if not (scarce and (is_partial or max(organs, key=lambda name: organs[name].size) in scarce)):
        return []
    found = {name: measurements[name] for name in scarce if name in measurements}
    return [name for name, measurement in found.items() if not (measurement.is_confident and measurement.touches.any())]


def anatomical_fit(measurements: Measurements, organs: Mapping[str, Prior], mirrored: Collection[int] = ()) -> float:
    """Score from 0 to 1 how well the organs were found, at their usual sizes and in their usual arrangement.

    The score is that of the scan after mirroring it along the axes in `mirrored`.
    """
    fits = position_fits(measurements, organs, mirrored)
    return fmean(measurements[name].fit * fits[name] if name in fits else 0.0 for name in organs)


def position_fits(
    measurements: Measurements, organs: Mapping[str, Prior], mirrored: Collection[int] = ()
) -> dict[str, float]:
    """Score from 0 to 1 how usual each found organ's position among the others is."""
    found = {name: measurements[name] for name in organs if name in measurements}
    if not found:
        return {}
    settings = next(iter(found.values())).settings
    directions = np.where([axis in mirrored for axis in range(3)], -1, 1)
    # Each organ gives an estimate of the body's origin. It is less precise along an axis on which the organ is cut.
    origins, deviations = np.empty((2, len(found), 3))
    for row, (name, organ) in enumerate(found.items()):
        prior = organs[name]
        slack = (settings.position_slack + 0.5 * organ.touches) * prior.size ** (1 / 3)
        origins[row] = directions * organ.centre - [along.middle for along in prior.position]
        deviations[row] = np.hypot([along.scatter for along in prior.position], slack)
    weights = np.array([[organ.fit + 1e-6] for organ in found.values()]) / deviations**2
    residuals = (origins - (origins * weights).sum(0) / weights.sum(0)) / deviations
    excess = (np.abs(residuals) - settings.usual_deviations).clip(0)
    return dict(zip(found, np.exp(-0.5 * (excess**2).sum(1)).tolist(), strict=True))
