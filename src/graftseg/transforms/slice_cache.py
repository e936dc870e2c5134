"""Prepared slices on disk, so that memory does not grow with the number of cases."""

import math
import shutil
import tempfile
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graftseg.config.preprocessing import Preprocessing
from graftseg.labels.boxes import boxes
from graftseg.runtime.errors import GraftsegError
from graftseg.runtime.processes import ProcessGroup
from graftseg.scans import Scan
from graftseg.transforms.label_codes import EncodedLabels
from graftseg.transforms.preprocessing import Slicing, normalised

_HEADROOM = 1.15  # kept finer than the plan's pixels, so that zooming in still finds detail
_FOREGROUND_SAMPLES = 200
_SHARED_BYTES = 2**26
_HALF = np.dtype(np.float16)

DARK = 0.15
"""Normalised values up to this far above a scan's lowest are air, or outside its field of view."""


@dataclass(frozen=True)
class Brightness:
    """A structure's normalised values, by channel. `spread` is a robust standard deviation."""

    median: NDArray[np.float32]
    spread: NDArray[np.float32]

    @classmethod
    def of(cls, values: NDArray[np.float16]) -> Brightness:
        low, median, high = np.percentile(values.astype(np.float32), [16, 50, 84], 0).astype(np.float32)
        return cls(median, (high - low) / 2)


@dataclass(frozen=True)
class Entry:
    """One cached case, whose slices of `size_px` start at `offset`.

    `table` and `drawn` are as in `EncodedLabels`. `foreground` has, for each structure that the case
    holds, some of its voxels as rows of (slice, y, x), and `brightness` is taken there.
    `darkest` is each channel's lowest value, and `dark_share` the share of the scan that is about as dark.

    Where a teacher made the labels, the voxels of `doubted` structures count as unknown, and `false_positives` are places
    that it marked by mistake. One that `is_synthetic` is no case, but was made from one.
    """

    offset: int
    slicing: Slicing
    size_px: tuple[int, int]
    code_type: np.dtype[Any]
    table: NDArray[np.bool_]
    annotated: tuple[bool, ...]
    foreground: dict[int, NDArray[np.uint16]]
    brightness: dict[int, Brightness]
    darkest: Tensor
    dark_share: float
    doubted: tuple[int, ...] = ()
    false_positives: NDArray[np.uint16] | None = None
    is_synthetic: bool = False


class SliceCache:
    """The file has no name: it is private to the user, and gone when the process ends, however it ends."""

    def __init__(self, preprocessing: Preprocessing, rng: np.random.Generator, copies: int = 1) -> None:
        """`copies` of it must fit on this machine."""
        self.preprocessing, self._rng = preprocessing, rng
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._room = shutil.disk_usage(tempfile.gettempdir()).free // 2 // copies

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    @property
    def is_full(self) -> bool:
        return self._file.seek(0, 2) > self._room

    def add(self, scan: Scan, encoded: EncodedLabels) -> Entry:
        slicing = Slicing.of(scan, self.preprocessing)
        sides = zip(slicing.native_px, slicing.extent_px, strict=True)
        height, width = (max(1, min(native, round(extent * _HEADROOM))) for native, extent in sides)
        pixels = normalised(scan, self.preprocessing.windows, slicing.axis, (height, width)).half().numpy()
        codes = np.moveaxis(encoded.codes, slicing.axis, 0)
        for axis, side in ((1, height), (2, width)):
            codes = codes.take(((np.arange(side) + 0.5) * codes.shape[axis] / side).astype(np.intp), axis)
        offset = self._file.seek(0, 2)
        self._write(offset, pixels, codes)
        foreground = self._foreground(codes, encoded)
        brightness = {index: Brightness.of(pixels[at[:, 0], :, at[:, 1], at[:, 2]]) for index, at in foreground.items()}
        some = torch.from_numpy(pixels[..., ::3, ::3]).float()
        darkest = some.amin((0, 2, 3))
        dark_share = float((some < darkest[:, None, None] + 2 * DARK).float().mean())
        labelling = codes.dtype, encoded.table, encoded.annotated, foreground, brightness
        return Entry(offset, slicing, (height, width), *labelling, darkest, dark_share)

    def relabel(self, entry: Entry, encoded: EncodedLabels, false_positives: NDArray[np.bool_]) -> Entry:
        """With other labels under the same table, on the entry's own grid (slices, height, width)."""
        self._write(self._codes_start(entry), encoded.codes.astype(entry.code_type))
        foreground = self._foreground(encoded.codes, encoded)
        return replace(
            entry,
            annotated=encoded.annotated,
            foreground=foreground,
            false_positives=self._picked(false_positives) if false_positives.any() else None,
        )

    def slices(self, entry: Entry) -> Tensor:
        """All of them: float16 (slices, channels, height, width)."""
        self._file.seek(entry.offset)
        shape = entry.slicing.count, self.preprocessing.channels, *entry.size_px
        return torch.from_numpy(np.fromfile(self._file, np.float16, math.prod(shape)).reshape(shape))

    def share(self, processes: ProcessGroup) -> None:
        """Copy the leader's slices into the other members' empty caches."""
        if not processes.is_leader:
            while len(part := processes.receive()):
                self._write(self._file.seek(0, 2), part)
        elif processes.size > 1:
            self._file.seek(0)
            while len(processes.broadcast(np.frombuffer(self._file.read(_SHARED_BYTES), np.uint8))):
                pass

    def _write(self, offset: int, *arrays: NDArray[Any]) -> None:
        try:
            self._file.seek(offset)
            for array in arrays:
                np.ascontiguousarray(array).tofile(self._file)
        except OSError as error:
            raise GraftsegError(
                f"{tempfile.gettempdir()}: no room for the prepared scans. Free some, or set TMPDIR to another disk."
            ) from error

    def _codes_start(self, entry: Entry) -> int:
        return (
            entry.offset + entry.slicing.count * self.preprocessing.channels * math.prod(entry.size_px) * _HALF.itemsize
        )

    def _picked(self, mask: NDArray[np.bool_]) -> NDArray[np.uint16]:
        picked = np.unravel_index(self._rng.choice(np.flatnonzero(mask), _FOREGROUND_SAMPLES), mask.shape)
        return np.stack(picked, 1).astype(np.uint16)

    def _foreground(self, codes: NDArray[Any], encoded: EncodedLabels) -> dict[int, NDArray[np.uint16]]:
        foreground = {}
        for structure, box in enumerate(boxes(codes, encoded.groups)):
            if box:
                corner = np.array([side.start for side in box], np.uint16)
                foreground[structure] = corner + self._picked(encoded.table[:, structure][codes[box]])
        return foreground

    def read(self, entry: Entry, index: int, rows: slice, columns: slice) -> tuple[NDArray[np.float16], NDArray[Any]]:
        """A window of one slice: (planes, h, w) with its neighbours, and codes (drawn slices, h, w)."""
        (height, width), channels = entry.size_px, self.preprocessing.channels
        count = (rows.stop - rows.start) * width

        def window(start: int, plane: int, dtype: np.dtype[Any]) -> NDArray[Any]:
            self._file.seek(start + (plane * height + rows.start) * width * dtype.itemsize)
            return np.frombuffer(self._file.read(count * dtype.itemsize), dtype).reshape(-1, width)[:, columns]

        shown = entry.slicing.neighbours(index, self.preprocessing)
        planes = [window(entry.offset, z * channels + c, _HALF) for c in range(channels) for z in shown]
        codes_start = self._codes_start(entry)
        codes = [window(codes_start, z, entry.code_type) for z in (shown if self.preprocessing.slab else [index])]
        return np.stack(planes), np.stack(codes)
