"""Synthetic 2D images of two kinds that data sets rarely hold: with no lesion, and with two.

Without them, a network learns that every image has exactly one lesion, near its middle.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch.nn import functional as F

from graftseg.config.training import ReadingSettings
from graftseg.labels.boxes import Box, box_around
from graftseg.scans import Scan
from graftseg.transforms.label_codes import EncodedLabels
from graftseg.transforms.preprocessing import cropped

_TRIES = 40
_LEAST_SIDE_PX = 12
_BLANK = 0.04  # of the range of values


def synthetic_examples(
    scan: Scan, encoded: EncodedLabels, rng: np.random.Generator, settings: ReadingSettings
) -> Iterator[tuple[Scan, EncodedLabels]]:
    """Yield a crop without any structure and, at random, the image with a second lesion. Either may not fit."""
    with_copy = rng.random() < settings.second_lesion_share
    if scan.is_2d and all(encoded.annotated):
        if crop := _negative_crop(scan, encoded, rng, settings):
            yield crop, replace(encoded, codes=np.zeros(crop.geometry.shape, encoded.codes.dtype))
        # Among several structures, position may be what tells one from another.
        if with_copy and len(encoded.annotated) == 1 and (pasted := _with_second_lesion(scan, encoded, rng, settings)):
            yield pasted


def _negative_crop(
    scan: Scan, encoded: EncodedLabels, rng: np.random.Generator, settings: ReadingSettings
) -> Scan | None:
    """Find a crop of background. It is later preprocessed as an image of its own, like a close-up of healthy tissue."""
    shape, low, high = np.array(scan.geometry.shape[1:]), scan.pixels.min(), scan.pixels.max()
    for _ in range(_TRIES):
        size = (np.exp(rng.uniform(*np.log(settings.negative_sides)) + rng.uniform(-0.2, 0.2, 2)) * shape).astype(int)
        box = slice(0, 1), *_random_box(size, shape, rng)
        if size.min() >= _LEAST_SIDE_PX and not encoded.codes[box].any():
            crop = cropped(scan, box)
            if (crop.pixels.max(0) > low + _BLANK * (high - low)).mean() > 0.5:
                return crop
    return None


def _with_second_lesion(
    scan: Scan, encoded: EncodedLabels, rng: np.random.Generator, settings: ReadingSettings
) -> tuple[Scan, EncodedLabels] | None:
    """Blend a smaller copy of the lesion into the background, with the brightness of its new surroundings."""
    box = box_around(encoded.codes > 0)
    if box is None or (encoded.codes == len(encoded.table) - 1).any():
        return None
    margin = round(settings.second_lesion_margin * max(side.stop - side.start for side in box[1:]))
    rows, columns = (slice(max(side.start - margin, 0), side.stop + margin) for side in box[1:])
    image, labels, shape = scan.pixels[:, 0], encoded.codes[0], np.array(scan.geometry.shape[1:])
    source = np.concatenate([image, labels[None] > 0])[:, rows, columns]
    blank = _BLANK * np.ptp(image) + image.min()
    for _ in range(_TRIES):
        side_px = np.exp(rng.uniform(*np.log(settings.second_lesion_sides))) * min(shape)
        scale = min(side_px / max(source.shape[1:]) * (1 + 2 * settings.second_lesion_margin), 0.8)
        size = (scale * np.array(source.shape[1:])).astype(int)
        at = _random_box(size, shape, rng)
        if size.min() < _LEAST_SIDE_PX or labels[at].any() or (image[:, *at].max(0) <= blank).any():
            continue
        small = F.interpolate(torch.from_numpy(source)[None], size.tolist(), mode="bilinear", antialias=True)[0].numpy()
        patch, mask = small[:-1], small[-1] > 0.5
        if not mask.any() or mask.all():
            return None
        weight = np.clip(1.5 - ndimage.distance_transform_edt(~mask) / (scale * margin + 1) * 1.5, 0, 1)
        patch += np.median((image[:, *at] - patch)[:, ~mask], 1)[:, None, None]
        pixels, codes = scan.pixels.copy(), encoded.codes.copy()
        pixels[:, 0, at[0], at[1]] += weight * (patch - image[:, *at])
        codes[0][at][mask] = labels.max()
        return replace(scan, pixels=pixels.clip(image.min(), image.max())), replace(encoded, codes=codes)
    return None


def _random_box(size: NDArray[np.intp], shape: NDArray[np.intp], rng: np.random.Generator) -> Box:
    start = rng.integers(shape - size + 1)
    return tuple(map(slice, start, start + size, strict=True))
