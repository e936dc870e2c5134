"""Examples that sets of 2D images rarely hold, made from their cases: one with no finding, and one with two.

Without them, a network learns that every image has exactly one, near its middle.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from scipy import ndimage
from torch.nn import functional as F

from graftseg.labels.boxes import box_around
from graftseg.scans import Scan
from graftseg.transforms.label_codes import EncodedLabels
from graftseg.transforms.preprocessing import cropped

_SIDES = 0.12, 0.7  # shares of the image's
_COPY_SIDES = 0.1, 0.3
_SURROUNDINGS = 0.15  # of the lesion's side, copied along and blended in
_TRIES = 40
_LEAST_SIDE_PX = 12
_BLANK = 0.04  # of the range of values


def synthetic_examples(
    scan: Scan, encoded: EncodedLabels, rng: np.random.Generator, with_copy: bool
) -> Iterator[tuple[Scan, EncodedLabels]]:
    """A part of the image without any structure and, `with_copy`, the image with a second lesion, as there is room."""
    if scan.is_2d and all(encoded.annotated):
        if crop := _negative_crop(scan, encoded, rng):
            yield crop, replace(encoded, codes=np.zeros(crop.geometry.shape, encoded.codes.dtype))
        # Among several structures, one's place may be what tells it from another.
        if with_copy and len(encoded.annotated) == 1 and (pasted := _with_second_lesion(scan, encoded, rng)):
            yield pasted


def _negative_crop(scan: Scan, encoded: EncodedLabels, rng: np.random.Generator) -> Scan | None:
    """It is scaled and normalised as an image of its own, as a close-up of healthy tissue would be."""
    shape, low, high = np.array(scan.geometry.shape[1:]), scan.pixels.min(), scan.pixels.max()
    for _ in range(_TRIES):
        size = (np.exp(rng.uniform(*np.log(_SIDES)) + rng.uniform(-0.2, 0.2, 2)) * shape).astype(int)
        start = rng.integers(shape - size + 1)
        box = slice(0, 1), *map(slice, start.tolist(), (start + size).tolist(), strict=True)
        if size.min() >= _LEAST_SIDE_PX and not encoded.codes[box].any():
            crop = cropped(scan, box)
            if (crop.pixels.max(0) > low + _BLANK * (high - low)).mean() > 0.5:
                return crop
    return None


def _with_second_lesion(
    scan: Scan, encoded: EncodedLabels, rng: np.random.Generator
) -> tuple[Scan, EncodedLabels] | None:
    """A smaller copy of what is labelled, blended into the background with the brightness of its new surroundings."""
    box = box_around(encoded.codes > 0)
    if box is None or (encoded.codes == len(encoded.table) - 1).any():
        return None
    margin = round(_SURROUNDINGS * max(side.stop - side.start for side in box[1:]))
    rows, columns = (slice(max(side.start - margin, 0), side.stop + margin) for side in box[1:])
    image, labels, shape = scan.pixels[:, 0], encoded.codes[0], np.array(scan.geometry.shape[1:])
    source, lit = np.concatenate([image, labels[None] > 0])[:, rows, columns], _BLANK * np.ptp(image) + image.min()
    for _ in range(_TRIES):
        scale = min(
            np.exp(rng.uniform(*np.log(_COPY_SIDES))) * min(shape) / max(source.shape[1:]) * (1 + 2 * _SURROUNDINGS),
            0.8,
        )
        size = (scale * np.array(source.shape[1:])).astype(int)
        start = rng.integers(shape - size + 1)
        at = tuple(map(slice, start.tolist(), (start + size).tolist(), strict=True))
        if size.min() < _LEAST_SIDE_PX or labels[at].any() or (image[:, *at].max(0) <= lit).any():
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
