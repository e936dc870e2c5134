"""What a few cases show about a data set: all that the plan is made from."""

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

_KEPT_VALUES = 4096
_THUMBNAIL_PX = 16


@dataclass(frozen=True)
class Fingerprint(Measured):
    """One case. `values` and `labelled_values` are (channels, samples): from everywhere, and from structures."""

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
        """Without `labels`, it has no shapes and no labelled values."""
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
            np.stack([sample(channel, _KEPT_VALUES) for channel in scan.pixels]),
            np.stack([sample(channel[labelled], _KEPT_VALUES) for channel in scan.pixels]),
            normalised(scan, (None,) * len(scan.pixels), axis, (_THUMBNAIL_PX, _THUMBNAIL_PX), middle).mean((0, 1)),
            content_share(scan) if scan.is_2d else 1.0,
        )
