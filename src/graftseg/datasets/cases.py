"""A case is one labelled scan. These classes hold its files, and its labels once they are read."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from graftseg.labels.maps import LabelMap
from graftseg.scans import Source


@dataclass(frozen=True)
class Case:
    """The files of one case. `images` are the channels.

    `labels` is one label map or, with `label_names`, a mask per structure. A file of several segments appears once for
    each name. `has_given_names` means that the user gave the names. `frame` is set if the files are a time series, of
    which this case is one frame.
    """

    name: str
    images: tuple[Source, ...]
    labels: tuple[Source, ...]
    patient: str = ""
    label_names: tuple[str, ...] = ()
    frame: int | None = None
    has_given_names: bool = False

    @property
    def series_name(self) -> str:
        """The name that all the frames of these files share."""
        return self.name if self.frame is None else self.name.rpartition("_")[0]


@dataclass(frozen=True, eq=False)
class Labels:
    """A case's label `values` (Z, Y, X) on the scan's grid, with 0 for background.

    `ignored` (Z, Y, X) marks voxels whose label is unknown, and their value is 0. `annotated` says for each of the data
    set's structures whether this case was annotated for it.
    """

    values: LabelMap
    ignored: NDArray[np.bool_] | None
    annotated: tuple[bool, ...]
