"""What `Model.predict` returns."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from graftseg.inference.review import Review
from graftseg.labels.names import name_key
from graftseg.postprocessing.segmentation import StructureMasks
from graftseg.rendering.colours import colour_of
from graftseg.runtime.errors import DataError, GraftsegError
from graftseg.scans import Scan, Segment, write_labels, write_segments
from graftseg.scans.writing import CERTAIN, is_segments_name


@dataclass(frozen=True, eq=False)
class Result:
    """One scan's label map or, with the status "unrecognized", a `message` and no map.

    `labels` names each value in the map, `parents` gives the nesting, and `experts` are those that ran.
    A structure that can lie in any of several has no parent, but those as its `hosts`.
    `distances` has each expert that could read the scan; up to 1 means that it accepts it.
    `review` lists the reasons to look at the mask before using it.
    `voxels` is the map in the inside orientation, (Z, Y, X) or (T, Z, Y, X).
    """

    status: Literal["ok", "unrecognized"]
    scan: Scan = field(repr=False)
    voxels: NDArray[np.unsignedinteger[Any]] | None = field(default=None, repr=False)
    experts: tuple[str, ...] = ()
    labels: Mapping[int, str] = field(default_factory=dict)
    parents: Mapping[str, str] = field(default_factory=dict)
    distances: Mapping[str, float] = field(default_factory=dict)
    message: str | None = None
    hosts: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    own_masks: StructureMasks | None = field(default=None, repr=False)
    review: tuple[Review, ...] = ()

    @property
    def mask(self) -> NDArray[np.unsignedinteger[Any]] | None:
        """The label map, with the axis order and shape of the input file or array."""
        return None if self.voxels is None else self.scan.to_native(self.voxels)

    def structure(self, name: str) -> NDArray[np.bool_]:
        """One structure's binary mask, shaped like `mask`. It includes what is nested in it or overlaps it."""
        return self.scan.to_native(self.layer(name))

    def layer(self, name: str) -> NDArray[np.bool_]:
        """The same, shaped like `voxels`."""
        masks, name = self._own(name)
        return masks.mask(name)

    def probability(self, name: str) -> NDArray[np.float32]:
        """One structure's chance in each voxel, in steps of 1/255, shaped like `mask`. It is from before clean-up."""
        probabilities: NDArray[np.float32] = np.divide(
            self.scan.to_native(self.probability_bytes(name)), CERTAIN, dtype=np.float32
        )
        return probabilities

    def probability_bytes(self, name: str) -> NDArray[np.uint8]:
        """The same from 0 to 255, shaped like `voxels`."""
        masks, name = self._own(name)
        if not masks.segmentations[name][0].probabilities:
            raise GraftsegError("This result has no probabilities. Predict with probabilities=True.")
        frames = [frame.probabilities[name].volume() for frame in masks.segmentations[name]]
        return np.stack(frames) if len(frames) > 1 else frames[0]

    def save(self, path: str | Path) -> None:
        """Write it on the input's grid, in the format that the ending names.

        .nii, .nii.gz, .nrrd, .mha and .png hold the label map. .seg.nrrd (3D Slicer), .seg.dcm (DICOM SEG) and
        .rtstruct.dcm hold each structure's whole mask, with its name and colour.
        """
        path = Path(path)
        if self.voxels is None:
            raise self._no_mask()
        if not is_segments_name(path):
            write_labels(self.voxels, self.scan, path)
            return
        if self.voxels.ndim > 3:
            raise DataError(f"{path}: segments hold one frame, but the scan has {len(self.voxels)}. Write NIfTI.")
        segments = [
            Segment(name, value, colour_of(name), functools.partial(self.layer, name))
            for value, name in self.labels.items()
        ]
        write_segments(segments, self.scan, path)

    def preview_png(self) -> bytes:
        """Return a PNG image of the outlines on a few slices."""
        from graftseg.rendering.preview import preview_png

        if self.voxels is None:
            raise self._no_mask()
        return preview_png(self.scan, self.voxels, self.labels, self.parents)

    def _repr_png_(self) -> bytes | None:
        """A notebook shows this."""
        return None if self.voxels is None else self.preview_png()

    def _own(self, name: str) -> tuple[StructureMasks, str]:
        if self.own_masks is None:
            raise self._no_mask()
        known = {name_key(label): label for label in self.labels.values()}
        if name_key(name) not in known:
            raise GraftsegError(f"This result has no '{name}'. It has: {', '.join(self.labels.values())}.")
        return self.own_masks, known[name_key(name)]

    def _no_mask(self) -> GraftsegError:
        return GraftsegError(f"There is no mask. {self.message}")
