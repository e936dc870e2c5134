"""Pair images with their masks, by DICOM's references or by name."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from graftseg.datasets.cases import Case
from graftseg.datasets.filenames import (
    IMAGE_WORDS,
    MASK_WORDS,
    channel_of,
    distinct_tails,
    file_key,
    is_plain_image,
    is_word,
    without_word,
)
from graftseg.datasets.patients import MIN_PATIENTS, infer_patients
from graftseg.datasets.references import match_references, patients_of
from graftseg.scans import Series, Source, stem

Parts = tuple[str, ...]
"""A file's case is named by its folders, without those that only say "images" or "masks", and then its stem."""


def pair_by_reference(images: dict[Source, Parts], masks: dict[Source, Parts], notes: list[str]) -> list[Case]:
    """Pair DICOM series with the segments that refer to them.

    The paired files are removed from `images` and `masks`, and so are the unlabelled series of the same studies.
    """
    matched = match_references(images, masks)
    if not matched:
        return []
    for mask in (mask for own in matched.values() for mask in own):
        del masks[mask]
    names = distinct_tails([images.pop(series) for series in matched])
    studies, by_name = {series.first.study for series in matched}, _MaskIndex(masks)
    others = [
        series
        for series, parts in images.items()
        if isinstance(series, Series) and series.first.study in studies
        if not by_name.named(parts) and not by_name.inside(parts)
    ]
    for series in others:
        del images[series]
    if others:
        notes.append(
            f"No segments refer to {len(others)} other series of these studies, such as {others[0]}: not used."
        )
    return [
        Case(name, (series,), tuple(own), patient)
        for (series, own), name, patient in zip(matched.items(), names, patients_of(list(matched)), strict=True)
    ]


def pair_by_name(image_files: dict[Source, Parts], mask_files: dict[Source, Parts], problems: list[str]) -> list[Case]:
    """Pair images with masks of the same name. Files that do not pair are reported in `problems`."""
    masks = _MaskIndex(mask_files)
    images = _group_channels(image_files, masks)
    per_folder = Counter(image.parts[:-1] for image in images)
    per_stem = Counter(file_key(image.parts[-1]) for image in images)
    # If there are enough folders, each counts as a patient or a part of one, whatever its files are called.
    by_folder = len(per_folder) >= MIN_PATIENTS
    patients = infer_patients(
        ["_".join(image.parts[:-1] if by_folder and image.parts[:-1] else image.parts) for image in images]
    )
    owners: dict[Source, Source] = {}
    cases = []
    for image, patient in zip(images, patients, strict=True):
        folder, name = image.parts[:-1], image.parts[-1]
        paths = tuple(path for channel in sorted(image.channels) for path in image.channels[channel])
        is_alone = bool(folder) and per_folder[folder] == 1
        named = masks.named(image.parts)
        found = named or masks.inside(image.parts) or (masks.inside(folder) if is_alone else [])
        is_label_map = bool(named) or (len(found) == 1 and is_word(stem(found[0]), MASK_WORDS))
        problem = _fault(image, paths, found, is_label_map, owners)
        owners.update(dict.fromkeys(found, paths[0]))
        if problem:
            problems.append(problem)
            continue
        if is_alone and is_plain_image(name):
            name = "_".join(folder)
        elif len(per_stem) < len(images):
            name = "_".join(image.parts)
        structures = () if is_label_map else tuple(without_word(stem(path), MASK_WORDS) for path in found)
        cases.append(Case(name, paths, tuple(found), patient, structures))
    problems.extend(_unpaired_message(path) for path in mask_files if path not in owners)
    return cases


def _key(parts: Iterable[str]) -> Parts:
    return tuple(file_key(part) for part in parts)


class _MaskIndex:
    """An index of masks by their name, by their name without `_mask` or the like, and by their folder."""

    def __init__(self, masks: dict[Source, Parts]) -> None:
        self.by_name: dict[Parts, list[Source]] = defaultdict(list)
        self.by_folder: dict[Parts, list[Source]] = defaultdict(list)
        for path, (*folders, name) in masks.items():
            for variant in {name, without_word(name, MASK_WORDS)}:
                self.by_name[_key((*folders, variant))].append(path)
            self.by_folder[_key(folders)].append(path)

    def named(self, parts: Parts) -> list[Source]:
        """Return the label maps that carry this image's name."""
        *folders, name = parts
        exact = self.by_name.get(_key(parts))
        return exact or self.by_name.get(_key((*folders, without_word(name, IMAGE_WORDS))), [])

    def inside(self, parts: Parts) -> list[Source]:
        """Return the masks in the folder of this name."""
        return self.by_folder.get(_key(parts), []) if parts else []


@dataclass
class _Image:
    """The files of one image by channel. More than one file for a channel is a clash."""

    parts: Parts
    channels: dict[int, list[Source]] = field(default_factory=lambda: defaultdict(list))


def _group_channels(files: dict[Source, Parts], masks: _MaskIndex) -> list[_Image]:
    """Group files into images. `X_0001` is a channel of X only if X has a mask and `X_0001` has none of its own."""
    images: dict[Parts, _Image] = {}
    for path, parts in files.items():
        channel = 0
        if (numbered := channel_of(parts[-1])) and not masks.named(parts) and not masks.inside(parts):
            shared = (*parts[:-1], numbered[0])
            if masks.named(shared) or masks.inside(shared):
                parts, channel = shared, numbered[1]
        images.setdefault(_key(parts), _Image(parts)).channels[channel].append(path)
    return list(images.values())


def _unpaired_message(mask: Source) -> str:
    if isinstance(mask, Series) and mask.has_segments:
        return f"{mask}: the series that it refers to is missing or ambiguous. Add it, or pair them in a CSV file."
    return f"{mask}: this mask has no image. Add the image under the same name, or remove the mask."


def _fault(
    image: _Image, paths: tuple[Source, ...], masks: list[Source], is_label_map: bool, owners: dict[Source, Source]
) -> str | None:
    if clash := next((files for files in image.channels.values() if len(files) > 1), None):
        return f"{clash[0]}: {clash[1].name} has the same stem. Remove or rename one of them."
    if not masks:
        return f"{paths[0]}: this image has no mask. Add one under the same name, or remove the image."
    if is_label_map and len(masks) > 1:
        return f"{paths[0]}: both {masks[0].name} and {masks[1].name} could be its mask. Keep one of them."
    if masks[0] in owners:
        return f"{masks[0]}: it could be the mask of {owners[masks[0]].name} or {paths[0].name}. Rename one."
    if missing := sorted(set(range(max(image.channels))) - set(image.channels)):
        return f"{paths[0]}: channel _{missing[0]:04d} of this case is missing. Add it."
    return None
