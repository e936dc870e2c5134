"""Read the masks that another tool predicted for a data set's cases."""

import functools
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from graftseg.datasets.cases import Case
from graftseg.datasets.dataset import Dataset
from graftseg.datasets.filenames import MASK_WORDS, PREDICTION_WORDS, file_key, is_word, without_word
from graftseg.datasets.masks.layers import Layers
from graftseg.datasets.masks.legend import Legend
from graftseg.datasets.masks.reading import read_mask
from graftseg.labels.maps import LabelMap
from graftseg.labels.names import name_key
from graftseg.runtime.errors import DataError
from graftseg.scans import Scan, find_segments, is_scan_name, stem
from graftseg.scans.formats import is_dicom
from graftseg.scans.listing import walk_files

WORDS = MASK_WORDS + PREDICTION_WORDS
PREVIEWS, PROBABILITIES, REPLACED = "previews", "probabilities", "replaced"
"""`predict` writes these subfolders, whose files are named after the cases too but are not their masks."""


def read_prediction(dataset: Dataset, case: Case, scan: Scan, folder: Path) -> LabelMap:
    """Read the case's mask in `folder` as (Z, Y, X) on the scan's grid, with the meaning of `Labels.values`.

    The folder is listed once for each opened data set, so masks that are added later are not seen.
    """
    folder, coding = Path(folder), dataset.coding
    label_maps, in_case_folder = _index(dataset, folder).candidates(case)
    if len(label_maps) > 1:
        names = " and ".join(str(path.relative_to(folder)) for path in label_maps[:2])
        raise DataError(f"{folder}: both {names} could be the mask of {case.name}. Keep one of them.")
    if label_maps and (values := _by_name(dataset, case, scan, label_maps[0])) is not None:
        return values
    if label_maps:
        legend = coding if isinstance(coding, Legend) else Legend.declared(coding.structures, None)
        return legend.read_predicted(read_mask(label_maps[0], case.frame, legend.table.keys()), scan)
    if isinstance(coding, Layers):
        names_by_path = {path: without_word(stem(path), WORDS) for path in in_case_folder}
        known = {path: name for path, name in names_by_path.items() if name_key(name) in coding.keys}
        if known:
            return coding.read(replace(case, labels=tuple(known), label_names=tuple(known.values())), scan).values
    raise DataError(f"{folder}: no mask for {case.name}. Add it under that name.")


def _by_name(dataset: Dataset, case: Case, scan: Scan, path: Path) -> LabelMap | None:
    """Read a file's segments by name. Return None for a label map, or a Slicer file that has only other names."""
    structures = {name_key(structure.name): structure for structure in dataset.structures if structure.name}
    segments = find_segments(path)
    known = [segment for segment in segments or () if name_key(segment.name) in structures]
    if not known and segments is not None and is_dicom(path):
        names = ", ".join(segment.name for segment in segments)
        raise DataError(f"{path}: the data has none of its segments ({names}). Name the data's labels with --label.")
    if not known:
        return None
    if isinstance(dataset.coding, Layers):
        held = tuple({name_key(s.name): s.name for s in known if name_key(s.name) in dataset.coding.keys}.values())
        return dataset.coding.read(replace(case, labels=(path,) * len(held), label_names=held), scan).values
    # A voxel in several segments goes to the smallest, as a tumour's does in a map of liver and tumour.
    voxels = [(np.flatnonzero(each.mask_on(scan)), structures[name_key(each.name)]) for each in known]
    values = np.zeros(scan.geometry.shape, np.min_scalar_type(max(dataset.coding.table.values())))
    for indices, structure in sorted(voxels, key=lambda pair: (-len(pair[1].members), -len(pair[0]))):
        inner = (other.members for other in dataset.structures if other.members < structure.members)
        values.flat[indices] = min(structure.members.difference(*inner) or structure.members)
    return values


class _Index:
    """An index of a folder's masks, under each name by which a case could refer to them."""

    def __init__(self, folder: Path) -> None:
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        self._by_folder: dict[str, list[Path]] = defaultdict(list)
        self._at_top: dict[str, list[Path]] = defaultdict(list)
        for path in map(Path, filter(is_scan_name, walk_files(folder))):
            folders = [file_key(part) for part in path.parts[len(folder.parts) : -1] if not is_word(part, WORDS)]
            if not {PREVIEWS, PROBABILITIES, REPLACED}.isdisjoint(folders):
                continue
            for last in _stems(path):
                for name in {last, "_".join([*folders, last])}:
                    self._by_name[name].append(path)
                if not folders:
                    self._at_top[last].append(path)
            self._by_folder["_".join(folders)].append(path)

    def candidates(self, case: Case) -> tuple[list[Path], list[Path]]:
        """Return the label maps named after the case or else its files, and the files in a folder of its name."""
        name = file_key(case.series_name)
        file_names = {file_key(stem(path)) for path in (case.images[0], *(() if case.label_names else case.labels))}
        in_case_folder = self._by_folder.get(name, [])
        named = {path for path in in_case_folder if is_word(stem(path), WORDS) or _stems(path) & file_names}
        named.update(self._by_name.get(name, ()))
        named = named or {
            path
            for file_name in file_names
            for path in self._at_top.get(file_name, ())
            if any(other in name or name in other for other in _stems(path))
        }
        return sorted(named), in_case_folder


@functools.lru_cache(maxsize=1)
def _index(dataset: Dataset, folder: Path) -> _Index:
    """Index a folder. `dataset` is only part of the cache key, so that a newly opened one lists the folder again."""
    return _Index(folder)


def _stems(path: Path) -> set[str]:
    name = stem(path)
    return {file_key(name), file_key(without_word(name, WORDS))}
