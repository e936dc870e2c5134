"""What networks draw on one scan, with overlaps kept."""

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
from graftseg.postprocessing.probabilities import Move, ProbabilityMap

_EVERYWHERE, _NOWHERE = (slice(None),) * 3, (slice(0, 0),) * 3


@dataclass(frozen=True)
class Segmentation:
    """`indices` (Z, Y, X) are 0, or 1 + a place in `names`.

    A map has one structure to a voxel, so those that overlap others have their whole masks in `layers` too.
    `probabilities` are there if they were asked for. `measurements` describe the structures in the map, and `removed` those
    that were taken out of it, since they lie outside the scan.
    """

    names: Sequence[str]
    indices: LabelMap
    layers: Mapping[str, NDArray[np.bool_]] = field(default_factory=dict)
    probabilities: Mapping[str, ProbabilityMap] = field(default_factory=dict)
    measurements: dict[str, Measurement] = field(default_factory=dict)
    removed: dict[str, Measurement] = field(default_factory=dict)

    def moved(self, move: Move) -> Segmentation:
        """On another grid. The findings stay as the network saw them."""
        layers = {name: move(layer) for name, layer in self.layers.items()}
        probabilities = {name: each.moved(move) for name, each in self.probabilities.items()}
        return replace(self, indices=move(self.indices), layers=layers, probabilities=probabilities)

    def without(self, name: str, parents: Mapping[str, str]) -> Segmentation:
        """Erase a structure and whatever is nested in it. The arrays change in place, and the result replaces this."""
        if box := self.box(name, parents):
            mask = self.mask(name, parents, box)
            for values in (self.indices, *self.layers.values()):
                values[box][mask] = 0
        gone = set(itertools.compress(self.names, within(name, self.names, parents))) & self.measurements.keys()
        measurements = {each: measurement for each, measurement in self.measurements.items() if each not in gone}
        return replace(
            self, measurements=measurements, removed=self.removed | {each: self.measurements[each] for each in gone}
        )

    def mask(self, name: str, parents: Mapping[str, str], box: Box = _EVERYWHERE) -> NDArray[np.bool_]:
        """One structure, with whatever is nested in it."""
        inside = indices_within(name, self.names, parents)
        mask = np.isin(self.indices[box], [place + 1 for place in inside], kind="sort")
        for place in inside:
            if self.names[place] in self.layers:
                mask |= self.layers[self.names[place]][box]
        return mask

    def box(self, name: str, parents: Mapping[str, str]) -> Box | None:
        """Around that mask. None if it is empty."""
        return enclosing_box(itertools.compress(self._boxes, within(name, self.names, parents)))

    @functools.cached_property
    def _boxes(self) -> list[Box | None]:
        mapped = boxes(self.indices, [[value] for value in range(1, len(self.names) + 1)])
        whole = (box_around(self.layers[name]) if name in self.layers else None for name in self.names)
        return [enclosing_box(pair) for pair in zip(mapped, whole, strict=True)]


@dataclass(frozen=True)
class StructureMasks:
    """Structures as their own experts drew them, before joining gave each voxel to one.

    `segmentations` has, for each structure, the drawing that holds it in every frame. A nested structure is no part of its
    parent where it lies in another of its `hosts`.
    """

    segmentations: Mapping[str, Sequence[Segmentation]]
    parents: Mapping[str, str]
    hosts: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def mask(self, name: str) -> NDArray[np.bool_]:
        """(Z, Y, X) or, for a series, (T, Z, Y, X). It includes whatever is nested in the structure."""
        box, part = self.cropped(name)
        frames = np.zeros((len(part), *self.segmentations[name][0].indices.shape), bool)
        frames[:, *box] = part
        return frames if len(frames) > 1 else frames.squeeze(0)

    def cropped(self, name: str) -> tuple[Box, NDArray[np.bool_]]:
        """The box around that mask, and the mask within it, always with an axis for frames."""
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
