"""Synthetic volumes with a cubic organ and a spot."""

import numpy as np

from graftseg.config.plan import Plan
from graftseg.config.preprocessing import Preprocessing, Window
from graftseg.datasets import Labels, Structure
from graftseg.planning.shapes import Measured, measure
from graftseg.scans import Scan
from graftseg.transforms import augmentation
from graftseg.transforms.label_codes import EncodedLabels
from graftseg.transforms.slice_cache import SliceCache

NAMES = ("organ", "spot")
STRUCTURES = [Structure(name, value, frozenset({value})) for value, name in enumerate(NAMES, 1)]
PREPROCESSING = Preprocessing(
    windows=(Window(low=-9, high=9, centre=0, spread=100),), slice_axis=0, pixel_mm=1, context_mm=(-2, 0, 2)
)
SCATTERED = (1, 6, 2, 0, 7, 1, 5, 2, 8, 1)
PLAN = Plan(
    preprocessing=PREPROCESSING, crop_px=32, batch=1, focus=1, augmentation=augmentation.NONE, minutes=None, steps=1
)


def organ_cases(sides=SCATTERED, corner=(22, 12, 12), contrast=-3):
    """Return the cached entries and the measured shapes of one case for each of the spot's `sides`."""
    rng, entries, measured = np.random.default_rng(0), [], []
    with SliceCache(PREPROCESSING, rng) as cache:
        for side in sides:
            values = np.zeros((80, 96, 96), np.uint8)
            values[20:44, 10:40, 10:40] = 1
            values[tuple(slice(start, start + side) for start in corner)] = 2
            scan = Scan.from_array(values.T, (1, 1, 1))
            values = scan.pixels[0].astype(np.uint8)
            scan.pixels[0] = np.choose(values, [0, 4, 4 + contrast]) + rng.normal(0, 1, values.shape)
            encoded = EncodedLabels.of(Labels(values, None, (True, True)), STRUCTURES)
            entries.append(cache.add(scan, encoded))
            measured.append(Measured(scan.geometry, measure(encoded, (1, 1, 1)), encoded.annotated))
    return entries, measured
