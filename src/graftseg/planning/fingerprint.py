"""What a few cases show about a data set: all that the plan is made from."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from graftseg.config.plan import View
from graftseg.datasets import Labels, Structure
from graftseg.planning.shapes import Measured, measure
from graftseg.scans import Scan
from graftseg.scans.modality import acquired_axis, is_hounsfield, sample
from graftseg.transforms.label_codes import Coded
from graftseg.transforms.padding import content_share
from graftseg.transforms.preprocessing import normalised

_KEPT_VALUES = 4096
_THUMBNAIL_PX = 16


@dataclass(frozen=True)
class Fingerprint(Measured):
    """One case. `values` and `labelled_values` are (channels, samples): from everywhere, and from structures."""

    is_picture: bool
    axis: int
    hounsfield: tuple[bool, ...]
    values: NDArray[np.float32]
    labelled_values: NDArray[np.float32]
    thumbnail: Tensor
    content_share: float

    @classmethod
    def of(cls, scan: Scan, labels: Labels, structures: Sequence[Structure]) -> Fingerprint:
        axis, labelled = acquired_axis(scan), labels.values > 0
        middle = [scan.geometry.shape[axis] // 2]
        plain = View(windows=(None,) * len(scan.pixels))
        return cls(
            scan.geometry,
            measure(Coded.of(labels, structures), scan.geometry.spacing_mm),
            labels.drawn,
            scan.is_picture,
            axis,
            tuple(is_hounsfield(scan, channel) for channel in range(len(scan.pixels))),
            np.stack([sample(channel, _KEPT_VALUES) for channel in scan.pixels]),
            np.stack([sample(channel[labelled], _KEPT_VALUES) for channel in scan.pixels]),
            normalised(scan, plain, axis, (_THUMBNAIL_PX, _THUMBNAIL_PX), middle).mean((0, 1)),
            content_share(scan) if scan.is_picture else 1.0,
        )
