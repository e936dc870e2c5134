"""Pair DICOM SEG and RTSTRUCT files with the series that they refer to, in whichever folder they lie."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from graftseg.scans import Series, Source


def match_references(images: Iterable[Source], masks: Iterable[Source]) -> dict[Series, list[Series]]:
    """Return the files of segments for each series that has any.

    A file is matched by the images that it names, or else by their series. If it names no series, its frame of
    reference decides.
    """
    indexes: list[dict[str, dict[Series, None]]] = [defaultdict(dict) for _ in range(3)]
    for series in (image for image in images if isinstance(image, Series)):
        for instance in series.instances:
            for index, uid in zip(indexes, instance.uids, strict=True):
                index[uid][series] = None
    matched: dict[Series, list[Series]] = defaultdict(list)
    for mask in masks:
        if isinstance(mask, Series) and (references := mask.first.references):
            kinds = zip(indexes, references[:2] if references[1] else references, strict=False)
            named = ({series for uid in uids for series in index.get(uid, ())} for index, uids in kinds)
            if owner := _nearest(next(filter(None, named), set()), mask):
                matched[owner].append(mask)
    return dict(matched)


def patients_of(series: Sequence[Series]) -> list[str]:
    """Return each series' patient ID, or its study if an anonymiser gave all studies the same ID."""
    is_one = len({each.first.patient for each in series}) == 1
    return [(not is_one and each.first.patient) or each.first.study for each in series]


def _nearest(candidates: set[Series], mask: Series) -> Series | None:
    """Among copies of a series, which share its UIDs, return the one whose folder is nearest the mask, if one is."""
    path = mask.path.absolute()
    shared = {series: sum(map(path.is_relative_to, (series.path / "_").absolute().parents)) for series in candidates}
    deepest = max(shared.values(), default=0)
    nearest = [series for series, depth in shared.items() if depth == deepest]
    return nearest[0] if len(nearest) == 1 else None
