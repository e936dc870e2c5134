"""What `Model.predict` returns."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from graftseg.inference.review import Review
from graftseg.labels.maps import LabelMap, Mask
from graftseg.labels.names import name_key
from graftseg.postprocessing.segmentation import StructureMasks
from graftseg.rendering.colours import colour_of
from graftseg.runtime.errors import DataError, GraftsegError
from graftseg.scans import Scan, Segment, write_labels, write_segments
from graftseg.scans.writing import PROBABILITY_SCALE, is_segments_name


@dataclass(frozen=True, eq=False)
class Result:
    """The segmentation of one scan or, if no expert accepts the scan, the reason why there is none."""

    status: Literal["ok", "unrecognized"]
    """With "unrecognized", no expert accepts the scan. There is then a `message`, and no mask."""
    scan: Scan = field(repr=False)
    """The scan as it was read, with its geometry."""
    voxels: LabelMap | None = field(default=None, repr=False)
    """The label map in graftseg's own axis order: (Z, Y, X), or (T, Z, Y, X) for a series. See also `mask`."""
    experts: tuple[str, ...] = ()
    """The names of the experts that ran."""
    labels: Mapping[int, str] = field(default_factory=dict)
    """The name of the structure that each value of the label map stands for."""
    parents: Mapping[str, str] = field(default_factory=dict)
    """For each nested structure, the structure that it lies in."""
    distances: Mapping[str, float] = field(default_factory=dict)
    """The scan's distance from each expert that could read it. An expert accepts a distance of up to 1."""
    message: str | None = None
    """Why the scan was refused, and what can be done about it."""
    hosts: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For a structure that can lie in any of several others, such as a nodule in either lung, all of those."""
    own_masks: StructureMasks | None = field(default=None, repr=False)
    """Each structure as its own expert segmented it. `structure` and `layer` read their masks from this."""
    review: tuple[Review, ...] = ()
    """The reasons to check the mask before using it. Each has a `reason` and a `structure`."""

    @property
    def mask(self) -> LabelMap | None:
        """The label map, with the axis order and shape of the input file or array. A refused scan has None."""
        return None if self.voxels is None else self.scan.to_native(self.voxels)

    def structure(self, name: str) -> Mask:
        """Return one structure's binary mask, shaped like `mask`. It includes what is nested in it or overlaps it.

        Args:
            name: The structure's name. Case, spaces, hyphens and underscores do not matter.
        """
        return self.scan.to_native(self.layer(name))

    def layer(self, name: str) -> Mask:
        """Return one structure's binary mask as `structure` does, but shaped like `voxels`.

        Args:
            name: The structure's name.
        """
        masks, name = self._look_up(name)
        return masks.mask(name)

    def probability(self, name: str) -> NDArray[np.float32]:
        """Return one structure's probability in each voxel, shaped like `mask`.

        Probabilities are in steps of 1/255, and from before the clean-up. They need `predict(..., probabilities=True)`.

        Args:
            name: The structure's name.
        """
        levels = self.scan.to_native(self.probability_bytes(name))
        return np.divide(levels, PROBABILITY_SCALE, dtype=np.float32)

    def probability_bytes(self, name: str) -> NDArray[np.uint8]:
        """Return one structure's probabilities as bytes from 0 to 255, shaped like `voxels`.

        Args:
            name: The structure's name.
        """
        masks, name = self._look_up(name)
        if not masks.segmentations[name][0].probabilities:
            raise GraftsegError("This result has no probabilities. Predict with probabilities=True.")
        frames = [frame.probabilities[name].volume() for frame in masks.segmentations[name]]
        return np.stack(frames) if len(frames) > 1 else frames[0]

    def save(self, path: str | Path) -> None:
        """Write the segmentation on the input's grid.

        Args:
            path: The file to write. Its ending chooses the format. .nii, .nii.gz, .nrrd, .mha and .png hold the label
                map. .seg.nrrd (3D Slicer), .seg.dcm (DICOM SEG) and .rtstruct.dcm hold each structure's whole mask,
                with its name and colour.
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
        """Return the preview that a notebook shows."""
        return None if self.voxels is None else self.preview_png()

    def _look_up(self, name: str) -> tuple[StructureMasks, str]:
        """Return the structures' masks, and the spelling of `name` that they use."""
        if self.own_masks is None:
            raise self._no_mask()
        known = {name_key(label): label for label in self.labels.values()}
        if name_key(name) not in known:
            raise GraftsegError(f"This result has no '{name}'. It has: {', '.join(self.labels.values())}.")
        return self.own_masks, known[name_key(name)]

    def _no_mask(self) -> GraftsegError:
        return GraftsegError(f"There is no mask. {self.message}")
