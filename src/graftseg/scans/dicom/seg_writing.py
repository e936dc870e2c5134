"""Writing a binary DICOM Segmentation, whose frames lie on those of its series."""

import functools
import re
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from graftseg.scans.dicom import derived
from graftseg.scans.dicom.stacking import Stack
from graftseg.scans.scan import Scan
from graftseg.scans.segments import Segment, pack

if TYPE_CHECKING:
    from highdicom.seg import SegmentDescription
    from pydicom.sr.coding import Code


def encode(segments: Sequence[Segment], like: Scan, path: Path) -> bytes:
    import highdicom

    stack = derived.source_stack(like, path)
    sources = list(derived.source_headers(stack).values())
    if not like.is_picture and not sources[0].get("SliceThickness"):  # an image may leave it empty, a SEG may not
        sources[0].SliceThickness = f"{np.linalg.norm(like.native.affine[:3, 2]):.6g}"
    numbers = range(1, len(segments) + 1)
    layers, places = pack(segments, numbers)
    layers = [_in_source_order(layer, like, stack) for layer in layers]
    if len(layers) == 1:
        pixels = layers[0]
    else:  # a plane for each segment, of which only the pages that are written to take memory
        planes = np.zeros((len(segments), *layers[0].shape), np.uint8)
        for plane, number, place in zip(planes, numbers, places, strict=True):
            plane[layers[place] == number] = 1
        pixels = np.moveaxis(planes, 0, -1)
    warnings.filterwarnings("ignore", module=r"highdicom\.")  # its doubts about a patient's name quote it
    with derived.deriving(stack):
        dataset = highdicom.seg.Segmentation(
            sources,
            pixels,
            "BINARY",
            [_described(segment, number) for number, segment in zip(numbers, segments, strict=True)],
            content_label=derived.MAKER.upper(),
            content_description=derived.NOTICE,
            **derived.new_series(),
        )
    return derived.to_bytes(dataset)


def _in_source_order(labels: NDArray[Any], like: Scan, stack: Stack) -> NDArray[Any]:
    """(frames, rows, columns), with a frame for each source file, or for each frame of the only one."""
    planes, slices = like.to_volume(labels)[0][..., 0].T, stack.phases[0]
    if slices[0].path != slices[-1].path:
        return planes
    source = next(instance for instance in stack.series.instances if instance.path == slices[0].path)
    ordered = np.zeros((len(source.frames), *planes.shape[1:]), planes.dtype)
    ordered[[frame.index for frame in slices]] = planes
    return ordered


def _described(segment: Segment, number: int) -> "SegmentDescription":
    """With the SNOMED CT code that has the segment's very name, less its side; else that of tissue."""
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
def _known_codes() -> dict[frozenset[str], tuple["Code", "Code"]]:
    """The category and type of each organ and lesion that the standard lists for segments, by its words."""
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
