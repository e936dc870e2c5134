"""Read the position of each frame of a DICOM file. Enhanced files state it per frame, and other files once."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from graftseg.runtime.errors import DataError
from graftseg.scans.dicom.elements import Numbers, numbers, text
from graftseg.scans.geometry import LPS_TO_RAS, Affine, is_usable
from graftseg.scans.limits import MAX_2D_PIXELS, MAX_FRAMES, check_count, check_size

if TYPE_CHECKING:
    from pydicom import Dataset

SAME_DIRECTION = 0.005
"""The direction cosines of two parallel frames may differ by this much, since they are stored rounded."""

# These elements tell apart the frames at one position. The keys are their functional groups in an enhanced file.
_PHASE_KEYWORDS = {
    "FrameContentSequence": ("TemporalPositionIndex", "TemporalPositionIdentifier", "TriggerTime"),
    "CardiacSynchronizationSequence": ("NominalCardiacTriggerDelayTime",),
    "MREchoSequence": ("EffectiveEchoTime", "EchoTime"),
    "MRDiffusionSequence": ("DiffusionBValue",),
    "": ("AcquisitionNumber",),
}


@dataclass(frozen=True, slots=True)
class Frame:
    """Frame `index` of a file, in DICOM's world coordinates (LPS, mm). Fields that the file does not give are empty.

    `orientation` has the direction along a row, then down a column. `pixel_mm` has the distance between rows, then
    between columns. `gaps_mm` are the slice spacings that the file states. `phase` orders frames in time.
    """

    path: Path
    index: int
    shape: tuple[int, int]
    position: Numbers
    orientation: Numbers
    pixel_mm: Numbers
    gaps_mm: Numbers
    rescale: tuple[float, float]
    phase: tuple[Numbers | str, ...]

    @property
    def has_position(self) -> bool:
        return (len(self.position), len(self.orientation), len(self.pixel_mm)) == (3, 6, 2)

    @property
    def normal(self) -> NDArray[np.float64]:
        normal = np.cross(self.orientation[:3], self.orientation[3:])
        return np.asarray(normal / (np.linalg.norm(normal) or 1))

    def is_parallel(self, other: Frame) -> bool:
        return (
            self.has_position and other.has_position and math.dist(self.orientation, other.orientation) < SAME_DIRECTION
        )

    def affine(self, step: NDArray[np.float64]) -> Affine:
        """Return the affine from (column, row, slice) to RAS, for slices that start here and lie `step` apart."""
        along, down = np.reshape(self.orientation, (2, 3)) * np.array(self.pixel_mm)[::-1, None]
        affine = np.vstack([np.column_stack([along, down, step, self.position]), [0, 0, 0, 1]])
        if not is_usable(affine):
            raise DataError(f"{self.path}: its orientation and pixel spacing span no volume. Export it again.")
        return np.asarray(LPS_TO_RAS @ affine)

    def __str__(self) -> str:
        return f"{self.path.name}, frame {self.index + 1}" if self.index else self.path.name


def read_frames(dataset: Dataset, path: Path) -> tuple[Frame, ...]:
    count, shape = int(sum(numbers(dataset, "NumberOfFrames")) or 1), (int(dataset.Rows), int(dataset.Columns))
    check_size(path, shape[::-1], MAX_2D_PIXELS)
    check_count(path, count, "frames", MAX_FRAMES)
    described = len(dataset.get("PerFrameFunctionalGroupsSequence") or ())
    if count < 1 or described not in (0, count):
        raise DataError(f"{path}: it has {count} frames, but describes {described}. Export it again.")
    frames = []
    for index in range(count):
        measures = functional_group(dataset, index, "PixelMeasuresSequence")
        rescale = functional_group(dataset, index, "PixelValueTransformationSequence")
        slope, intercept = (sum(numbers(rescale, keyword)) for keyword in ("RescaleSlope", "RescaleIntercept"))
        groups = ((functional_group(dataset, index, name), keywords) for name, keywords in _PHASE_KEYWORDS.items())
        frames.append(
            Frame(
                path,
                index,
                shape,
                numbers(functional_group(dataset, index, "PlanePositionSequence"), "ImagePositionPatient"),
                numbers(functional_group(dataset, index, "PlaneOrientationSequence"), "ImageOrientationPatient"),
                numbers(measures, "PixelSpacing"),
                tuple(abs(mm) for mm in numbers(measures, "SpacingBetweenSlices", "SliceThickness") if mm),
                (slope or 1.0, intercept),
                (*(numbers(group, *keywords) for group, keywords in groups), text(dataset, "AcquisitionTime")),
            )
        )
    return tuple(frames)


def functional_group(dataset: Dataset, index: int, name: str) -> Dataset:
    """Return the frame's own functional group of this name, or the shared one, or else the file's top level."""
    if name and text(dataset, "NumberOfFrames"):
        own = dataset.get("PerFrameFunctionalGroupsSequence")
        for holder in (*([own[index]] if own else ()), *(dataset.get("SharedFunctionalGroupsSequence") or ())):
            if items := holder.get(name):
                group: Dataset = items[0]
                return group
    return dataset
