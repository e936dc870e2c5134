"""Read header values as plain text and numbers.

DICOM stores most values as text, from which pydicom makes validated objects. For a long series that takes longer than
parsing the files, so these functions read the raw text.
"""

import functools
import math
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pydicom import Dataset
    from pydicom.tag import BaseTag

Numbers = tuple[float, ...]

_TEXT_VRS = ("CS", "DS", "IS", "LO", "TM", "UI")


def values(dataset: Dataset, keyword: str) -> list[Any]:
    """Return an element's values, which are text unless it is binary. An absent or empty element has none."""
    tag, is_text = _entry(keyword)
    element = dataset.get_item(tag, keep_deferred=True)
    if element is None:
        return []
    if not (element.is_raw and is_text):
        held = dataset[tag]
        return list(held.value) if held.VM > 1 else [held.value] * held.VM
    stored = (element.value or b"").decode("latin-1").strip("\0 ")
    return [value.strip() for value in stored.split("\\")] if stored else []


def text(dataset: Dataset, keyword: str) -> str:
    return "\\".join(map(str, values(dataset, keyword)))


def numbers(dataset: Dataset, *keywords: str) -> Numbers:
    """Return the values of these elements in one tuple, skipping any element that is not all finite numbers."""
    found: list[float] = []
    for keyword in keywords:
        try:
            own = list(map(float, values(dataset, keyword)))
        except TypeError, ValueError:
            continue
        found += own if all(map(math.isfinite, own)) else []
    return tuple(found)


@functools.cache
def _entry(keyword: str) -> tuple[BaseTag, bool]:
    from pydicom.datadict import dictionary_VR
    from pydicom.tag import Tag

    return Tag(keyword), dictionary_VR(keyword) in _TEXT_VRS
