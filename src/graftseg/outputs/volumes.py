"""Measuring each structure's volume, and `volumes.csv`, which lists the volumes of all the masks in a folder."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from graftseg.inference.result import Result
from graftseg.metrics.spreadsheet import to_csv
from graftseg.outputs.manifest import Outcome, Volume
from graftseg.scans import Scan

VOLUMES = "volumes.csv"
COLUMNS = ("input", "output", *Volume.model_fields, "review")

_DECIMALS = 6


def measure_volumes(result: Result) -> tuple[Volume, ...]:
    """Measure every structure in every frame. A 2D image has no spacing, and so has no volumes."""
    if result.voxels is None or result.own_masks is None or result.scan.is_2d:
        return ()
    frames = result.voxels.reshape(-1, *result.scan.geometry.shape)
    return tuple(
        volume
        for value, name in result.labels.items()
        for box, masks in [result.own_masks.cropped(name)]
        for volume in volumes_of(name, value, count_voxels(frames[:, *box] == value), count_voxels(masks), result.scan)
    )


def count_voxels(masks: NDArray[np.bool_]) -> list[int]:
    """Count the voxels in each frame of (T, Z, Y, X) masks."""
    return [int(np.count_nonzero(mask)) for mask in masks]


def volumes_of(name: str, value: int, labelled: Sequence[int], whole: Sequence[int], scan: Scan) -> list[Volume]:
    """Convert one structure's voxel counts in each frame to volumes: those with its label, and its whole mask's."""
    return [
        Volume(
            structure=name,
            label=value,
            frame=index if len(labelled) > 1 else None,
            volume_ml=round(labelled[index] * scan.geometry.voxel_ml, _DECIMALS),
            whole_ml=round(whole[index] * scan.geometry.voxel_ml, _DECIMALS),
        )
        for index in range(len(labelled))
    ]


def volumes_csv(outcomes: Iterable[Outcome]) -> bytes | None:
    """Return the table, or None if it has no row. It has a byte order mark, which Excel needs to read UTF-8."""
    rows = [
        {"input": o.input, "output": o.output, **volume.model_dump(), "review": _reasons(o, volume.structure)}
        for o in outcomes
        for volume in o.volumes
    ]
    return to_csv(COLUMNS, rows).encode("utf-8-sig", errors="backslashreplace") if rows else None


def _reasons(outcome: Outcome, structure: str) -> str:
    """List the reasons for review that concern this structure or the whole scan."""
    return " ".join(dict.fromkeys(each.reason for each in outcome.review if each.structure in (None, structure)))
