"""Write a binary DICOM Segmentation, whose frames lie on those of its series."""

import functools
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from graftseg.scans.dicom import derived
from graftseg.scans.dicom.frames import functional_group
from graftseg.scans.dicom.privacy import without_warnings
from graftseg.scans.dicom.stacking import Stack
from graftseg.scans.geometry import LPS_TO_RAS
from graftseg.scans.scan import Scan
from graftseg.scans.segments import Segment, pack

if TYPE_CHECKING:
    from highdicom.seg import SegmentDescription
    from pydicom import Dataset
    from pydicom.sr.coding import Code


@without_warnings()
def encode(segments: Sequence[Segment], like: Scan, path: Path) -> bytes:
    import highdicom

    stack = derived.source_stack(like, path)
    sources = list(derived.source_headers(stack).values())
    numbers = range(1, len(segments) + 1)
    layers, indices = pack(segments, numbers)
    layers = [_in_source_order(layer, like, stack) for layer in layers]
    if len(layers) == 1:
        pixels = layers[0]
    else:  # Each segment gets a plane. Only the memory pages that are written to are allocated.
        planes = np.zeros((len(segments), *layers[0].shape), np.uint8)
        for plane, number, index in zip(planes, numbers, indices, strict=True):
            plane[layers[index] == number] = 1
        pixels = np.moveaxis(planes, 0, -1).view(_Planes)
    if is_empty := not layers[0].any():  # highdicom would write every slice of an empty SEG, where one will do.
        pixels[0, 0, 0] = 1
    del layers
    with derived.deriving(stack):
        if not like.is_2d:
            _write_grid(sources, like, stack)
        dataset = highdicom.seg.Segmentation(
            sources,
            pixels,
            "BINARY",
            [_described(segment, number) for number, segment in zip(numbers, segments, strict=True)],
            content_label=derived.MAKER.upper(),
            content_description=derived.NOTICE,
            **derived.new_series(),
        )
    if is_empty:
        dataset.PixelData = bytes(len(dataset.PixelData))
    return derived.to_bytes(dataset)


class _Planes(np.ndarray[Any, Any]):
    """highdicom sums the planes to find overlaps. This array does so in a small type, not 8 bytes a voxel."""

    def sum(self, *args: Any, **options: Any) -> Any:
        options.setdefault("dtype", np.min_scalar_type(self.shape[-1]))
        return np.asarray(self).sum(*args, **options)


def _write_grid(sources: Sequence[Dataset], like: Scan, stack: Stack) -> None:
    """Write one complete grid into all the headers and their shared groups, from where highdicom copies it."""
    from pydicom import Dataset

    first, index = sources[0], stack.phases[0][0].index
    gap = f"{abs(stack.phases[0][0].normal @ (LPS_TO_RAS @ like.native.affine)[:3, 2]):.8g}"
    own, measures = functional_group(first, index, "PixelMeasuresSequence"), Dataset()
    measures.PixelSpacing, measures.SpacingBetweenSlices = own.PixelSpacing, gap
    measures.SliceThickness = own.get("SliceThickness") or gap
    orientation = functional_group(first, index, "PlaneOrientationSequence")
    for source in sources:
        if "PerFrameFunctionalGroupsSequence" in source:
            source.SharedFunctionalGroupsSequence = source.get("SharedFunctionalGroupsSequence") or [Dataset()]
            shared = source.SharedFunctionalGroupsSequence[0]
            shared.PixelMeasuresSequence, shared.PlaneOrientationSequence = [measures], [orientation]
        else:
            source.update(measures)
            source.ImageOrientationPatient = orientation.ImageOrientationPatient


def _in_source_order(labels: NDArray[Any], like: Scan, stack: Stack) -> NDArray[Any]:
    """Return labels as (frames, rows, columns), with a frame per source file, or per frame of the only file."""
    planes, slices = like.to_volume(labels)[0][..., 0].T, stack.phases[0]
    if slices[0].path != slices[-1].path:
        return planes
    source = next(instance for instance in stack.series.instances if instance.path == slices[0].path)
    ordered = np.zeros((len(source.frames), *planes.shape[1:]), planes.dtype)
    ordered[[frame.index for frame in slices]] = planes
    return ordered


def _described(segment: Segment, number: int) -> SegmentDescription:
    """Describe a segment with the SNOMED CT code of the same name, apart from its side, or else with that of tissue."""
    import highdicom
    from pydicom.sr.codedict import codes

    words = _words(segment.name)
    sides = [side for word, side in (("left", codes.SCT.Left), ("right", codes.SCT.Right)) if word in words]
    known = _known_codes().get(words - {"left", "right"}) if len(sides) < 2 else None
    category, kind = known or (codes.SCT.Tissue, codes.SCT.Tissue)
    description = highdicom.seg.SegmentDescription(
        number,
        derived.long_string(segment.name),
        category,
        kind,
        algorithm_type="AUTOMATIC",
        algorithm_identification=highdicom.AlgorithmIdentificationSequence(
            derived.MAKER, codes.DCM.ArtificialIntelligence, version(derived.MAKER)
        ),
        display_color=highdicom.color.CIELabColor.from_rgb(*segment.colour),
    )
    if known and sides:
        side = highdicom.sr.CodedConcept.from_code(sides[0])
        description.SegmentedPropertyTypeCodeSequence[0].SegmentedPropertyTypeModifierCodeSequence = [side]
    return description


@functools.cache
def _known_codes() -> dict[frozenset[str], tuple[Code, Code]]:
    """Return the category and type of each organ and lesion that the standard lists, keyed by the words of its name."""
    from pydicom.sr.codedict import codes

    groups = {codes.SCT.AnatomicalStructure: codes.cid7192, codes.SCT.MorphologicallyAbnormalStructure: codes.cid7194}
    return {
        _words(code.meaning): (category, code)
        for category, group in groups.items()
        for code in group.concepts.values()
        if code.scheme_designator == "SCT"
    }


def _words(name: str) -> frozenset[str]:
    return frozenset(re.findall(r"[^\W_]+", name.casefold()))
