"""Decode the pixels of a series, rescaled so that high values are bright."""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graftseg.runtime.errors import DataError
from graftseg.scans import itk
from graftseg.scans.dicom.files import parsing, read_dataset
from graftseg.scans.dicom.instances import Instance
from graftseg.scans.dicom.pixel_data import Compressed, Uncompressed
from graftseg.scans.dicom.series import Series
from graftseg.scans.dicom.stacking import stack
from graftseg.scans.raster import Raster

IO = "GDCMImageIO"
_DECODING_THREADS = 2  # ITK releases the interpreter's lock.
_MULTI_FRAME_CAPTURE = "1.2.840.10008.5.1.4.1.1.7.3"
_PIXEL_DESCRIPTION, _PALETTE, _PIXELS = slice(0x00280002, 0x00280104), slice(0x00281101, 0x00281224), 0x7FE0


def read(series: Series) -> Raster:
    """Read a series, with its colours, or else its phases, as channels."""
    found, native = stack(series)
    phases, samples = found.phases, series.first.samples
    if samples > 1 and len(phases) > 1:
        raise DataError(f"{series}: it has both frames and colours. Save a file for each frame.")
    indices = {(frame.path, frame.index): (t, k) for t, phase in enumerate(phases) for k, frame in enumerate(phase)}
    shape = phases[0][0].shape
    values = np.empty((len(phases), samples, len(phases[0]), *shape), np.float32)

    def decode(instance: Instance) -> None:
        with _decoded(instance) as (decoded, is_rescaled):
            if decoded.shape != (len(instance.frames), *shape, samples)[: 3 + (samples > 1)]:
                raise DataError(f"{instance.path}: its pixels are not of its series' size. Export it again.")
            for frame, plane in zip(instance.frames, decoded, strict=True):
                t, k = indices[frame.path, frame.index]
                values[t, :, k] = np.moveaxis(np.atleast_3d(plane), 2, 0)
                if not is_rescaled:
                    values[t, :, k] *= frame.rescale[0]
                    values[t, :, k] += frame.rescale[1]

    with ThreadPoolExecutor(_DECODING_THREADS) as pool:
        list(pool.map(decode, series.instances))
    channels = values.reshape(-1, *values.shape[2:])
    canonical = channels if native.is_2d else native.orientation.to_canonical(channels.T)
    return Raster(canonical, native, may_be_time=len(phases) > 1)


@contextmanager
def _decoded(instance: Instance) -> Iterator[tuple[NDArray[Any], bool]]:
    """Yield a file's frames, and whether they are already rescaled. ITK parses the header again, so it comes last."""
    path, pixels, shape = instance.path, instance.pixels, instance.frames[0].shape
    with parsing(path):
        if isinstance(pixels, Compressed):
            pixels.check(path, shape)
        stored = pixels.read(path, (len(instance.frames), *shape)) if isinstance(pixels, Uncompressed) else None
    if stored is not None:
        yield stored, False
        return
    with itk.voxel_view(path, IO, path) if instance.is_plain else _stored(instance) as decoded:
        yield decoded, instance.is_plain


@contextmanager
def _stored(instance: Instance) -> Iterator[NDArray[Any]]:
    """Yield a file's values without rescaling them. MONOCHROME1 is inverted within the range of its bits.

    ITK applies one rescaling to a whole file, and fails on signed MONOCHROME1 and on a spacing of 0. It is therefore
    given a temporary copy that holds only the pixels.
    """
    from pydicom import Dataset

    with tempfile.TemporaryDirectory() as folder:
        with parsing(instance.path):
            dataset, bare = read_dataset(instance.path), Dataset()
            for part in (dataset[_PIXEL_DESCRIPTION], dataset[_PALETTE], dataset.group_dataset(_PIXELS)):
                bare.update(part)
            is_inverted = bare.PhotometricInterpretation == "MONOCHROME1"
            if is_inverted:
                bare.PhotometricInterpretation = "MONOCHROME2"
            bare.SOPClassUID, bare.SOPInstanceUID, bare.file_meta = _MULTI_FRAME_CAPTURE, "1", dataset.file_meta
            bare.file_meta.setdefault("TransferSyntaxUID", "1.2.840.10008.1.2")
            bare.save_as(Path(folder, "pixels"), enforce_file_format=True)
            top = -1 if bare.PixelRepresentation else 2**bare.BitsStored - 1
        del dataset, bare, part
        with itk.voxel_view(Path(folder, "pixels"), IO, instance.path) as stored:
            yield top - stored if is_inverted else stored
