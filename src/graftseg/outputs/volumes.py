"""Each structure's volume, and `volumes.csv`, which lists them for all the masks in a folder."""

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
    """A picture has no spacing, and so no volumes."""
    if result.voxels is None or result.own_masks is None or result.scan.is_2d:
        return ()
    frames = result.voxels.reshape(-1, *result.scan.geometry.shape)
    return tuple(
        volume
        for value, name in result.labels.items()
        for box, masks in [result.own_masks.cropped(name)]
        for volume in volumes_of(name, value, count(frames[:, *box] == value), count(masks), result.scan)
    )


def count(masks: NDArray[np.bool_]) -> list[int]:
    """The voxels in each frame of (T, Z, Y, X) masks."""
    return [int(np.count_nonzero(mask)) for mask in masks]


def volumes_of(name: str, value: int, labelled: Sequence[int], whole: Sequence[int], scan: Scan) -> list[Volume]:
    """One structure's, from its voxels in each frame: those that have its label, and those of its whole mask."""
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
    """None where there is no volume. Excel takes a file for UTF-8 only by its byte order mark."""
    rows = [
        {"input": o.input, "output": o.output, **volume.model_dump(), "review": _reasons(o, volume.structure)}
        for o in outcomes
        for volume in o.volumes
    ]
    return to_csv(COLUMNS, rows).encode("utf-8-sig", errors="backslashreplace") if rows else None


def _reasons(outcome: Outcome, structure: str) -> str:
    """Those for this structure, and those for the whole scan."""
    return " ".join(dict.fromkeys(each.reason for each in outcome.review if each.structure in (None, structure)))
