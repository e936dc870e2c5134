"""The fingerprint of a data set: the properties of a few cases, from which the plan is made."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from graftseg.datasets import Case
from graftseg.planning.shapes import Measured, measure
from graftseg.scans import Scan
from graftseg.scans.modality import acquired_axis, is_hounsfield, sample
from graftseg.transforms.label_codes import EncodedLabels
from graftseg.transforms.padding import content_share
from graftseg.transforms.preprocessing import normalised

_SAMPLED_VALUES = 4096
_THUMBNAIL_PX = 16, 16


@dataclass(frozen=True)
class Fingerprint(Measured):
    """The properties of one case. `axis` is the one across which its slices were acquired.

    `values` and `labelled_values` are (channels, samples). They are intensities from the whole scan, and from its
    structures. `hounsfield` tells for each channel whether it is CT. The `thumbnail` is of the middle slice.
    """

    case: Case
    is_2d: bool
    axis: int
    hounsfield: tuple[bool, ...]
    values: NDArray[np.float32]
    labelled_values: NDArray[np.float32]
    thumbnail: Tensor
    content_share: float

    @classmethod
    def of(cls, case: Case, scan: Scan, labels: EncodedLabels | None) -> Fingerprint:
        """Measure a case. Without `labels`, its fingerprint has no shapes and no labelled values."""
        axis, labelled = acquired_axis(scan), labels.table.any(1)[labels.codes] if labels else False
        middle = [scan.geometry.shape[axis] // 2]
        return cls(
            scan.geometry,
            measure(labels, scan.geometry.spacing_mm) if labels else (),
            labels.annotated if labels else (),
            case,
            scan.is_2d,
            axis,
            tuple(is_hounsfield(scan, channel) for channel in range(len(scan.pixels))),
            np.stack([sample(channel, _SAMPLED_VALUES) for channel in scan.pixels]),
            np.stack([sample(channel[labelled], _SAMPLED_VALUES) for channel in scan.pixels]),
            normalised(scan, (None,) * len(scan.pixels), axis, _THUMBNAIL_PX, middle).mean((0, 1)),
            content_share(scan) if scan.is_2d else 1.0,
        )


def channel_count(cases: Sequence[Fingerprint]) -> int:
    """Return the usual number of channels. 2D images count as colour if any of them is."""
    counts = Counter(len(case.values) for case in cases)
    return max(counts) if cases[0].is_2d else counts.most_common(1)[0][0]


def main_axis(cases: Sequence[Fingerprint], slice_axis: int | None) -> int:
    """Return `slice_axis` or, if that is None, the axis across which most of the cases were acquired."""
    return Counter(case.axis for case in cases).most_common(1)[0][0] if slice_axis is None else slice_axis


def slice_gap_mm(cases: Sequence[Fingerprint], axis: int | None) -> float:
    """Return the median distance between the slices across `axis`. None stands for each case's own axis."""
    return float(np.median([case.geometry.spacing_mm[case.axis if axis is None else axis] for case in cases]))


def are_single_slices(cases: Sequence[Fingerprint], axis: int | None) -> bool:
    """Return whether every case has only one slice across `axis`. None stands for each case's own axis."""
    return all(case.geometry.shape[case.axis if axis is None else axis] == 1 for case in cases)
