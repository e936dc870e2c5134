"""Tell the images under a folder from the masks, by their folders, names and headers."""

from pathlib import Path

from graftseg.datasets.cases import Case
from graftseg.datasets.filenames import IMAGE_WORDS, MASK_WORDS, is_plain_image, is_word, without_word
from graftseg.datasets.pairing import Parts, pair_by_name, pair_by_reference
from graftseg.labels.names import name_key
from graftseg.runtime.errors import DataError
from graftseg.scans import Series, Source, holds_segments, path_of, stem
from graftseg.scans.listing import list_scans, subfolders

LAYOUTS = (
    "Expected images/ beside masks/ or labels/, nnU-Net's or the Decathlon's layout, masks named like "
    "X_mask among the images, a folder per case, DICOM series with SEG or RTSTRUCT files, or a CSV file with "
    "image and label columns."
)
PART_NAMES = frozenset({"train", "training", "val", "valid", "validation", "test", "testing"})


def pair_folder(root: Path, problems: list[str], notes: list[str]) -> tuple[str, list[Case]]:
    """Return the name of the folder's layout, and its cases. Files that do not pair are reported in `problems`."""
    folders = subfolders(root)
    image_folder = _role_folder(root, folders, IMAGE_WORDS)
    mask_folder = _role_folder(root, folders, MASK_WORDS)
    if image_folder and mask_folder:
        layout = f"{image_folder.name}/ beside {mask_folder.name}/"
        files = {
            path: _parts(path, top) for top in (image_folder, mask_folder) for path in _undamaged_sources(top, problems)
        }
        is_mask = {path for path in files if _below(path, root)[0] == mask_folder.name or holds_segments(path)}
    else:
        _refuse_parts(root, folders)
        files = {path: _parts(path, root) for path in _undamaged_sources(root, problems)}
        is_mask = _masks_among(list(files), root)
        layout = "masks among the images"
    images = {path: parts for path, parts in files.items() if path not in is_mask}
    masks = {path: parts for path, parts in files.items() if path in is_mask}
    if not images or not masks:
        found = f"{len(images)} images and {len(masks)} masks"
        raise DataError(f"{root}: found {found}. {LAYOUTS}")
    referred = pair_by_reference(images, masks, notes)
    cases = pair_by_name(images, masks, problems)
    if referred and not cases:
        return "DICOM series with segments", referred
    return "a mask per structure" if any(case.label_names for case in cases) else layout, referred + cases


def images_in(root: Path, problems: list[str]) -> list[Source]:
    """Return only the images. As in `pair_folder`, names and headers tell them from masks, never pixels."""
    folders = subfolders(root)
    top = _role_folder(root, folders, IMAGE_WORDS) or root
    if top == root:
        _refuse_parts(root, folders)
    files = _undamaged_sources(top, problems)
    masks = _masks_among(files, top)
    return [source for source in files if source not in masks]


def _undamaged_sources(folder: Path, problems: list[str]) -> list[Source]:
    """Return a folder's scans and masks, without DICOM files that are too damaged to show what they belong to."""
    found = list_scans(folder)
    faults = {each: each.first.fault for each in found if isinstance(each, Series) and not each.first.series}
    problems.extend(filter(None, faults.values()))
    return [source for source in found if not (isinstance(source, Series) and faults.get(source))]


def _role_folder(root: Path, folders: list[Path], words: tuple[str, ...]) -> Path | None:
    found = [folder for folder in folders if is_word(folder.name, words)]
    found = [folder for folder in found if name_key(folder.name).endswith("tr")] or found
    if len(found) > 1:
        found = [folder for folder in found if list_scans(folder)]
    if len(found) > 1:
        names = " and ".join(f"{folder.name}/" for folder in found)
        raise DataError(f"{root}: it has {names}. Keep one of them, or list the cases in a CSV file.")
    return found[0] if found else None


def _refuse_parts(root: Path, folders: list[Path]) -> None:
    """Refuse a folder with parts such as train/ and test/, since pooling them would spoil every later score."""
    parts = [folder for folder in folders if name_key(folder.name) in PART_NAMES]
    if len(parts) > 1:
        raise DataError(f"{root}: it holds several parts. Give one of them: {', '.join(map(str, parts))}.")


def _masks_among(files: list[Source], root: Path) -> set[Source]:
    """Return the files that a name or header marks as masks, and those beside a case folder's `ct` or `image` file."""
    plain_images = {path for path in files if is_plain_image(stem(path))}
    case_folders = {path.parent for path in plain_images} - {root}
    return {
        path
        for path in files
        if any(is_word(name, MASK_WORDS) for name in (*_below(path, root)[:-1], stem(path)))
        or without_word(stem(path), MASK_WORDS) != stem(path)
        or (path.parent in case_folders and path not in plain_images and not isinstance(path, Series))
        or holds_segments(path)
    }


def _below(source: Source, top: Path) -> Parts:
    """Return the parts of the path from `top` down to the file, or to the folder of the series."""
    return path_of(source).parts[len(top.parts) :]


def _parts(source: Source, top: Path) -> Parts:
    folders = _below(source, top)[:-1]
    return (*(name for name in folders if not is_word(name, IMAGE_WORDS + MASK_WORDS)), stem(source))
