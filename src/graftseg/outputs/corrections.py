"""Measuring a mask that somebody has corrected, from its file."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from graftseg.datasets import Input, find_inputs
from graftseg.datasets.masks.reading import read_mask
from graftseg.labels.hierarchy import containers, within
from graftseg.labels.maps import LabelMap
from graftseg.labels.names import name_key
from graftseg.outputs.files import Outputs
from graftseg.outputs.identity import Identity
from graftseg.outputs.manifest import EDITED, Outcome, Volume
from graftseg.outputs.volumes import count_voxels, volumes_of
from graftseg.runtime.errors import DataError, as_data_error
from graftseg.scans import Scan, align, count_frames, find_segments, read_scan

MaskReader = Callable[[str], NDArray[np.bool_] | None]
"""A function that returns a structure's (T, Z, Y, X) mask, or None if it was deleted."""


def remeasured(outcome: Outcome, outputs: Outputs, inputs: Mapping[str, Input]) -> Outcome:
    """Return the outcome marked as edited, with its mask's current volumes. `inputs` are this run's, by digest."""
    assert outcome.output
    path = outputs.folder / outcome.output
    changes: dict[str, object] = {"review": tuple(dict.fromkeys([*outcome.review, EDITED]))}
    try:
        with as_data_error(path):
            changes["sha256"] = outputs.checksum(outcome.output)
            if outcome.status == "ok" and (changes["sha256"] == outcome.sha256 or not outcome.volumes):
                return outcome.replace(**changes)  # the mask is measured already, or is of a 2D image
            scan = _scan_of(outcome, outputs.folder, inputs)
            changes |= {"status": "ok", "message": None, "volumes": tuple(_volumes(outcome, outputs.folder, scan))}
    except DataError as error:
        message = f"Its corrected mask is kept, but could not be measured. {error}"
        changes |= {"status": "error", "message": message, "volumes": ()}
    return outcome.replace(**changes)


def _scan_of(outcome: Outcome, folder: Path, inputs: Mapping[str, Input]) -> Scan:
    """Read the scan that the mask was made for or, if that cannot be found, the mask itself for its grid."""
    if outcome.input_sha256 and outcome.input_sha256 in inputs:
        return read_scan(inputs[outcome.input_sha256].paths)
    with suppress(DataError):
        for item in find_inputs([Path(outcome.input)]):
            if outcome.input_sha256 and Identity(item).input_sha256 == outcome.input_sha256:
                return read_scan(item.paths)
    files = [folder / name for name in outcome.masks.values() if (folder / name).exists()]
    path = files[0] if files else folder / str(outcome.output)
    if path.suffix in (".dcm", ".png"):
        raise DataError(f"{outcome.input}: moved or changed, and the mask needs its grid. Give it to `predict` again.")
    return read_scan(path)


def _volumes(outcome: Outcome, folder: Path, scan: Scan) -> Iterator[Volume]:
    path, labels, parents = folder / str(outcome.output), outcome.labels, outcome.parents
    if read := _mask_reader(outcome, folder, scan):
        frames, whole = _label_map(outcome, read, scan)
    else:
        frames, whole = _read_frames(path, scan, {0, *labels}), {}
        for name in labels.values():
            inside = list(compress(labels, within(name, labels.values(), parents)))
            whole[name] = count_voxels(np.isin(frames, inside, kind="sort"))
    for value, name in labels.items():
        yield from volumes_of(name, value, count_voxels(frames == value), whole.get(name, [0] * len(frames)), scan)


def _mask_reader(outcome: Outcome, folder: Path, scan: Scan) -> MaskReader | None:
    """Return a reader of each structure's own mask, or None if the output is a label map."""

    def from_file(name: str) -> NDArray[np.bool_] | None:
        path = folder / outcome.masks[name]
        return _read_frames(path, scan, {0, 1}) > 0 if path.exists() else None

    if outcome.masks:
        return from_file
    path = folder / str(outcome.output)
    if (segments := find_segments(path)) is None:
        return None
    # DICOM cuts long names, so a name that no structure has is taken for the one that starts with it.
    keys = sorted(map(name_key, outcome.labels.values()), key=len)
    owners = [next((key for key in keys if key.startswith(name_key(each.name))), None) for each in segments]
    if segments and not any(owners):
        raise DataError(f"{path}: none of its segments is called {' or '.join(outcome.labels.values())}. Rename them.")

    def from_segments(name: str) -> NDArray[np.bool_] | None:
        masks = [each.mask_on(scan) for each, owner in zip(segments, owners, strict=True) if owner == name_key(name)]
        return np.logical_or.reduce(masks)[None] if masks else None

    return from_segments


def _label_map(outcome: Outcome, read: MaskReader, scan: Scan) -> tuple[LabelMap, dict[str, list[int]]]:
    """Join masks that may overlap into a label map, and count each mask's voxels in each frame.

    A voxel keeps its first label, unless a structure is nested in that one or has it as a host. Only one mask is in
    memory at a time.
    """
    values = {name: value for value, name in outcome.labels.items()}
    around = {name: containers(name, outcome.parents, outcome.hosts) for name in values}
    outer_values = {name: [values[outer] for outer in outers if outer in values] for name, outers in around.items()}
    frames = np.zeros((1, *scan.geometry.shape), np.min_scalar_type(max(values.values())))
    whole: dict[str, list[int]] = {}
    for name in sorted(values, key=lambda name: len(outer_values[name])):
        if (mask := read(name)) is not None:
            frames = frames if whole else frames.repeat(len(mask), 0)
            frames[mask & np.isin(frames, [0, *outer_values[name]], kind="sort")] = values[name]
            whole[name] = count_voxels(mask)
    return frames, whole


def _read_frames(path: Path, scan: Scan, known: set[int]) -> LabelMap:
    """Read a mask as (T, Z, Y, X) on the scan's grid. An editor may have cropped it, turned it or made it float."""
    length = count_frames(path)
    masks = (read_mask(path, frame if length > 1 else None, known) for frame in range(length))
    return np.stack([align(mask.codes, mask.grid, scan, path) for mask in masks])
