"""The structures that networks found in one scan, with their overlaps kept."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from graftseg.labels.boxes import Box, box_around, boxes, enclosing_box
from graftseg.labels.hierarchy import indices_within, within
from graftseg.labels.maps import LabelMap
from graftseg.postprocessing.plausibility import Measurement
from graftseg.postprocessing.probabilities import GridTransform, ProbabilityMap

_EVERYWHERE, _NOWHERE = (slice(None),) * 3, (slice(0, 0),) * 3


@dataclass(frozen=True)
class Segmentation:
    """One network's labels for a scan. `indices` (Z, Y, X) holds 0, or 1 + a structure's index in `names`.

    A label map has one structure in a voxel, so structures that overlap others also have their whole masks in
    `layers`. `probabilities` are there if they were asked for. `measurements` describe the structures in the map, and
    `removed` those that were erased because they lie outside the scan.
    """

    names: Sequence[str]
    indices: LabelMap
    layers: Mapping[str, NDArray[np.bool_]] = field(default_factory=dict)
    probabilities: Mapping[str, ProbabilityMap] = field(default_factory=dict)
    measurements: dict[str, Measurement] = field(default_factory=dict)
    removed: dict[str, Measurement] = field(default_factory=dict)

    def transformed(self, transform: GridTransform) -> Segmentation:
        """Return the segmentation on another grid. The measurements stay on the grid that the network saw."""
        layers = {name: transform(layer) for name, layer in self.layers.items()}
        probabilities = {name: each.transformed(transform) for name, each in self.probabilities.items()}
        return replace(self, indices=transform(self.indices), layers=layers, probabilities=probabilities)

    def without(self, name: str, parents: Mapping[str, str]) -> Segmentation:
        """Erase a structure and whatever is nested in it. The arrays change in place, so use only the result."""
        if box := self.box(name, parents):
            mask = self.mask(name, parents, box)
            for values in (self.indices, *self.layers.values()):
                values[box][mask] = 0
        nested = set(itertools.compress(self.names, within(name, self.names, parents)))
        kept = {each: found for each, found in self.measurements.items() if each not in nested}
        erased = {each: found for each, found in self.measurements.items() if each in nested}
        return replace(self, measurements=kept, removed=self.removed | erased)

    def mask(self, name: str, parents: Mapping[str, str], box: Box = _EVERYWHERE) -> NDArray[np.bool_]:
        """Return the mask of one structure within `box`, with whatever is nested in it."""
        inside = indices_within(name, self.names, parents)
        mask = np.isin(self.indices[box], [index + 1 for index in inside], kind="sort")
        for index in inside:
            if self.names[index] in self.layers:
                mask |= self.layers[self.names[index]][box]
        return mask

    def box(self, name: str, parents: Mapping[str, str]) -> Box | None:
        """Return the bounding box of the structure's mask, or None if the mask is empty."""
        return enclosing_box(itertools.compress(self._boxes, within(name, self.names, parents)))

    @functools.cached_property
    def _boxes(self) -> list[Box | None]:
        mapped = boxes(self.indices, [[value] for value in range(1, len(self.names) + 1)])
        whole = (box_around(self.layers[name]) if name in self.layers else None for name in self.names)
        return [enclosing_box(pair) for pair in zip(mapped, whole, strict=True)]


@dataclass(frozen=True)
class StructureMasks:
    """Each structure as its own expert segmented it, before joining gave every voxel to one structure.

    `segmentations` has, for each structure, the segmentation that contains it in every frame. A nested structure is no
    part of its parent where it lies in another of its `hosts`.
    """

    segmentations: Mapping[str, Sequence[Segmentation]]
    parents: Mapping[str, str]
    hosts: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def mask(self, name: str) -> NDArray[np.bool_]:
        """Return a structure's mask (Z, Y, X), or (T, Z, Y, X) for a series, with whatever is nested in it."""
        box, part = self.cropped(name)
        frames = np.zeros((len(part), *self.segmentations[name][0].indices.shape), bool)
        frames[:, *box] = part
        return frames if len(frames) > 1 else frames.squeeze(0)

    def cropped(self, name: str) -> tuple[Box, NDArray[np.bool_]]:
        """Return the bounding box of a structure's mask, and the mask (T, z, y, x) within that box."""
        inside = list(itertools.compress(self.segmentations, within(name, self.segmentations, self.parents)))
        box = enclosing_box(frame.box(each, self.parents) for each in inside for frame in self.segmentations[each])
        box = box or _NOWHERE

        def stacked(each: str) -> NDArray[np.bool_]:
            return np.stack([frame.mask(each, self.parents, box) for frame in self.segmentations[each]])

        whole = stacked(name)
        for inner in (each for each in inside if each != name):
            part = stacked(inner)
            for host in (self.segmentations.keys() - inside).intersection(self.hosts.get(inner, ())):
                part &= ~stacked(host)
            whole |= part
        return box, whole
