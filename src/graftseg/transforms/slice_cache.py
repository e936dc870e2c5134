"""The cache of preprocessed slices. It is on disk, so that memory does not grow with the number of cases."""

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

_BROADCAST_BYTES = 2**26

DARK = 0.15
"""Normalised values up to this far above a scan's lowest are air, or outside its field of view."""


@dataclass(frozen=True)
class Brightness:
    """The statistics of a structure's normalised values, for each channel. `spread` is a robust standard deviation."""

    median: NDArray[np.float32]
    spread: NDArray[np.float32]

    @classmethod
    def of(cls, values: NDArray[np.float16]) -> Brightness:
        low, median, high = np.percentile(values.astype(np.float32), [16, 50, 84], 0).astype(np.float32)
        return cls(median, (high - low) / 2)


@dataclass(frozen=True)
class Entry:
    """One cached case. Its slices of `size_px` start at byte `offset`, and its label codes at `codes_offset`.

    `table` and `annotated` are as in `EncodedLabels`. For each structure that the case holds, `foreground` has a sample
    of its voxels as rows of (slice, y, x), and `brightness` is measured at those voxels.
    `darkest` is each channel's lowest value, and `dark_share` the share of the scan that is about as dark.

    With pseudo-labels, the voxels of `rejected` structures count as unknown, and `false_positives` is a sample of the
    voxels that the teacher marked by mistake. An entry that `is_synthetic` is a 2D image that was made from a case.
    """

    offset: int
    codes_offset: int
    slicing: Slicing
    size_px: tuple[int, int]
    code_type: np.dtype[Any]
    table: NDArray[np.bool_]
    annotated: tuple[bool, ...]
    foreground: dict[int, NDArray[np.uint16]]
    brightness: dict[int, Brightness]
    darkest: Tensor
    dark_share: float
    rejected: tuple[int, ...] = ()
    false_positives: NDArray[np.uint16] | None = None
    is_synthetic: bool = False


class SliceCache:
    """Slices in a file that has no name, so it is private to the user and is deleted however the process ends."""

    def __init__(self, preprocessing: Preprocessing, rng: np.random.Generator, copies: int = 1) -> None:
        """`copies` is the number of processes on this machine, each of which needs the disk space for a cache."""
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
        """Normalise and resample a case, and append it to the file."""
        slicing, oversampling = Slicing.of(scan, self.preprocessing), self.preprocessing.cache_oversampling
        sides = zip(slicing.native_px, slicing.extent_px, strict=True)
        height, width = (max(1, min(native, round(extent * oversampling))) for native, extent in sides)
        pixels = normalised(scan, self.preprocessing.windows, slicing.axis, (height, width)).half().numpy()
        codes = np.moveaxis(encoded.codes, slicing.axis, 0)
        for axis, side in ((1, height), (2, width)):
            codes = codes.take(((np.arange(side) + 0.5) * codes.shape[axis] / side).astype(np.intp), axis)
        offset, codes_offset = self._write(pixels), self._write(codes)
        foreground = self._foreground(codes, encoded)
        brightness = {index: Brightness.of(pixels[at[:, 0], :, at[:, 1], at[:, 2]]) for index, at in foreground.items()}
        subsampled = torch.from_numpy(pixels[..., ::3, ::3]).float()
        darkest = subsampled.amin((0, 2, 3))
        dark_share = float((subsampled < darkest[:, None, None] + 2 * DARK).float().mean())
        labelling = codes.dtype, encoded.table, encoded.annotated, foreground, brightness
        return Entry(offset, codes_offset, slicing, (height, width), *labelling, darkest, dark_share)

    def relabel(self, entry: Entry, encoded: EncodedLabels, false_positives: NDArray[np.bool_]) -> Entry:
        """Replace an entry's labels. The new ones have the same table, and are on its grid (slices, height, width)."""
        self._write(encoded.codes.astype(entry.code_type), entry.codes_offset)
        return replace(
            entry,
            annotated=encoded.annotated,
            foreground=self._foreground(encoded.codes, encoded),
            false_positives=self._sample_voxels(false_positives) if false_positives.any() else None,
        )

    def slices(self, entry: Entry) -> Tensor:
        """Return all of an entry's slices, as float16 (slices, channels, height, width)."""
        self._file.seek(entry.offset)
        shape = entry.slicing.count, self.preprocessing.channels, *entry.size_px
        return torch.from_numpy(np.fromfile(self._file, np.float16, math.prod(shape)).reshape(shape))

    def share(self, processes: ProcessGroup) -> None:
        """Copy rank 0's slices into the empty caches of the other processes."""
        if not processes.is_main:
            while len(part := processes.receive()):
                self._write(part)
        elif processes.size > 1:
            self._file.seek(0)
            while len(processes.broadcast(np.frombuffer(self._file.read(_BROADCAST_BYTES), np.uint8))):
                pass

    def _write(self, array: NDArray[Any], offset: int | None = None) -> int:
        """Write an array at `offset`, or else at the end of the file. Return where it starts."""
        try:
            start = self._file.seek(0, 2) if offset is None else self._file.seek(offset)
            np.ascontiguousarray(array).tofile(self._file)
        except OSError as error:
            raise GraftsegError(
                f"{tempfile.gettempdir()}: no room for the prepared scans. Free some, or set TMPDIR to another disk."
            ) from error
        return start

    def _sample_voxels(self, mask: NDArray[np.bool_]) -> NDArray[np.uint16]:
        indices = self._rng.choice(np.flatnonzero(mask), self.preprocessing.foreground_samples)
        return np.stack(np.unravel_index(indices, mask.shape), 1).astype(np.uint16)

    def _foreground(self, codes: NDArray[Any], encoded: EncodedLabels) -> dict[int, NDArray[np.uint16]]:
        foreground = {}
        for structure, box in enumerate(boxes(codes, encoded.groups)):
            if box:
                corner = np.array([side.start for side in box], np.uint16)
                foreground[structure] = corner + self._sample_voxels(encoded.table[:, structure][codes[box]])
        return foreground

    def read(self, entry: Entry, index: int, rows: slice, columns: slice) -> tuple[NDArray[np.float16], NDArray[Any]]:
        """Read a part of one slice and its context slices: pixels (planes, h, w) and codes (predicted slices, h, w)."""
        (height, width), channels = entry.size_px, self.preprocessing.channels
        count = (rows.stop - rows.start) * width

        def part(start: int, plane: int, dtype: np.dtype[Any]) -> NDArray[Any]:
            self._file.seek(start + (plane * height + rows.start) * width * dtype.itemsize)
            return np.frombuffer(self._file.read(count * dtype.itemsize), dtype).reshape(-1, width)[:, columns]

        context = entry.slicing.neighbours(index, self.preprocessing)
        planes = [part(entry.offset, z * channels + c, np.dtype(np.float16)) for c in range(channels) for z in context]
        predicted = context if self.preprocessing.slab else [index]
        codes = [part(entry.codes_offset, z, entry.code_type) for z in predicted]
        return np.stack(planes), np.stack(codes)
