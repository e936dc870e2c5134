"""The rules that decide how an expert sees a scan: pixel size, intensity, and context across slices."""

import math
import re
from collections.abc import Sequence

import numpy as np

from graftseg.config.overrides import Overrides
from graftseg.config.prediction import Inference
from graftseg.config.preprocessing import Preprocessing, Window
from graftseg.config.recipe import Recipe
from graftseg.networks.decoders import input_shape
from graftseg.planning.fingerprint import Fingerprint
from graftseg.planning.shapes import in_plane

_THICKNESS_PX = 6.5  # how thick the thinnest structure should look
_SIDE_PX = 104  # of a slice that one structure fills
_ENLARGED_SIDE_PX = 224
_DENSE_SIDE_PX = 208
_MOST_SIDE_PX = 320  # unless that would leave a structure thinner than the next
_LEAST_THICKNESS_PX = 2.0
_LARGEST_SIDE_PX = 2048
_MOST_ENLARGED = 2.0
STEP_PX = 1.5  # slices closer than this differ too little to be worth showing or drawing apart
_NEAR_OFFSETS = (-5, -2, -1, 0, 1, 2, 5)
_WIDE_OFFSETS = (-10, -6, -3, -2, -1, 0, 1, 2, 3, 6, 10)


def plan_preprocessing(
    prints: Sequence[Fingerprint],
    channel_names: Sequence[str],
    axis: int,
    effort: float,
    recipe: Recipe,
    overrides: Overrides,
) -> tuple[Preprocessing, Inference]:
    """Choose the pixel size, the context slices and the intensity windows. `effort` is 1 for five minutes on two cores."""
    channels = max(len(each.values) for each in prints)
    # Pictures have no scale, so their lengths are taken as shares of their side.
    units = [each.side(0) if each.is_2d else 1.0 for each in prints]
    pixels = [math.sqrt(in_plane(each.geometry.spacing_mm, axis).prod()) for each in prints]
    native = float(np.median(np.divide(pixels, units)))
    side = float(np.median([each.side(axis) / unit for each, unit in zip(prints, units, strict=True)]))
    gap = float(np.median([each.geometry.spacing_mm[axis] for each in prints]))
    is_flat = all(each.geometry.shape[axis] == 1 for each in prints)
    # Each of a dense volume's many slices would have to be predicted at the larger size, for no better Dice.
    is_dense = not is_flat and gap <= 3 * native
    enlarged_px = _DENSE_SIDE_PX if is_dense else _ENLARGED_SIDE_PX * effort**0.12
    pixel = _pixel(native, side, _thinnest(prints, units, axis), enlarged_px, effort)
    if prints[0].is_2d:
        share = max(round(float(np.quantile([each.content_share for each in prints], 0.1, method="lower")), 3), 0.001)
        return Preprocessing(
            windows=(None,) * channels,
            side_px=overrides.get("preprocessing.side_px", round(1 / pixel)) or 1,
            content_share=share,
        ), Inference()
    pixel = overrides.get("preprocessing.pixel_mm", pixel) or pixel
    step = max(gap, STEP_PX * pixel)
    length = float(np.median([each.geometry.shape[axis] * each.geometry.spacing_mm[axis] for each in prints]))
    offsets: Sequence[int]
    shape = input_shape(recipe)
    if shape.is_slab:
        half = min(math.ceil(length / step / 2), shape.slab_slices // 2)
        offsets = range(-half, half)
    elif recipe.wide_context and not is_flat:
        offsets = _WIDE_OFFSETS if gap <= 2.5 * pixel else (-2, -1, 0, 1, 2) if gap <= 4 * pixel else (-1, 0, 1)
    else:  # neighbours help while they still show the same structure
        offsets = (0,) if is_flat or gap > 4 * pixel else _NEAR_OFFSETS if gap <= 2.5 * pixel else (-1, 0, 1)
    as_acquired = gap > 5 * native or len({each.axis for each in prints}) > 1
    names = channel_names if len(channel_names) == channels else [""] * channels
    return Preprocessing(
        windows=tuple(_window(prints, channel, name) for channel, name in enumerate(names)),
        slice_axis=None if as_acquired else axis,
        pixel_mm=rounded(pixel),
        context_mm=tuple(rounded(offset * step) for offset in offsets),
        slab=shape.is_slab,
    ), Inference(step_mm=rounded(step if shape.is_slab else STEP_PX * pixel))


def rounded(length_mm: float) -> float:
    return float(f"{length_mm:.3g}")


def _pixel(native: float, side: float, thinnest: float, enlarged_px: float, effort: float) -> float:
    # Shrinking saves time and costs detail, so thin structures get less of it. Enlarging adds no detail,
    # but gives a thin structure more tokens.
    shrunk = side / (_SIDE_PX * (side / thinnest) ** 0.25 * effort**0.08)
    pixel = min(thinnest / _THICKNESS_PX, max(shrunk, native))
    finest = max(native / _MOST_ENLARGED, side / enlarged_px)
    pixel = max(pixel, min(finest, native), side / (_MOST_SIDE_PX * effort**0.25))
    return float(max(min(pixel, max(thinnest / _LEAST_THICKNESS_PX, native)), side / _LARGEST_SIDE_PX))


def _thinnest(prints: Sequence[Fingerprint], units: Sequence[float], axis: int) -> float:
    """The least, over structures, of the median thickness within a slice: twice the area over the perimeter."""
    medians = []
    for shapes in zip(*(each.shapes for each in prints), strict=True):
        cases = zip(shapes, prints, units, strict=True)
        found = [shape.thickness(each.geometry.spacing_mm, axis) / unit for shape, each, unit in cases if shape]
        medians += [float(np.median(found))] if found else []
    return min(medians)


def _window(prints: Sequence[Fingerprint], channel: int, name: str) -> Window | None:
    """CT keeps its absolute scale, centred on the structures. Other channels have none."""
    declared = "ct" in re.split(r"[^a-z]+", name.lower())
    if not declared and np.mean([each.hounsfield[channel] for each in prints]) < 0.9:
        return None
    values = np.concatenate([each.values[channel] for each in prints]).astype(float)
    labelled = np.concatenate([each.labelled_values[channel] for each in prints]).astype(float)
    inner = np.percentile(labelled, [0.5, 99.5])
    low = max(min(np.percentile(values, 0.1), inner[0]), -1024)  # below air there is only padding
    high = max(np.percentile(values, 99.9), inner[1])
    if high <= low:
        return None
    labelled = labelled.clip(*inner)
    return Window(low=low, high=high, centre=labelled.mean(), spread=max(labelled.std(), (high - low) / 30))
