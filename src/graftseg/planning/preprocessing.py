"""The rules for preprocessing: the pixel size, the context slices and the intensity windows."""

import math
import re
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from graftseg.config.planning import PlanningSettings, ResolutionRules, SliceRules
from graftseg.config.prediction import Inference
from graftseg.config.preprocessing import Preprocessing, Window
from graftseg.networks.decoders import input_shape
from graftseg.planning.context import PlanningContext
from graftseg.planning.fingerprint import Fingerprint, are_single_slices, channel_count, slice_gap_mm
from graftseg.planning.shapes import in_plane

_AIR_HU = -1024  # lower values are padding


def plan_preprocessing(
    cases: Sequence[Fingerprint], channel_names: Sequence[str], axis: int, effort: float, context: PlanningContext
) -> tuple[Preprocessing, Inference]:
    """Plan the preprocessing of slices across `axis`, and the distance between the slices that are predicted."""
    settings, overrides, shape = context.settings, context.overrides, input_shape(context.recipe)
    windows = intensity_windows(cases, channel_names, settings)
    pixel, native = _pixel_sizes(cases, axis, effort, settings.resolution)
    if cases[0].is_2d:
        share = max(round(float(np.quantile([case.content_share for case in cases], 0.1, method="lower")), 3), 0.001)
        return Preprocessing(windows=windows, side_px=round(1 / pixel) or 1, content_share=share), Inference()

    pixel = overrides.get("preprocessing.pixel_mm", pixel) or pixel
    gap, least_step = slice_gap_mm(cases, axis), settings.slices.least_step_px * pixel
    step = max(gap, least_step)
    offsets: Sequence[int] = (0,)
    if shape.is_slab:  # a slab is predicted at the distance of its own slices
        step = least_step = overrides.get("inference.step_mm", step) or step
        length = float(np.median([case.extent_mm[axis] for case in cases]))
        half = min(math.ceil(length / step / 2), shape.slab_slices // 2)
        offsets = range(-half, half)
    elif not are_single_slices(cases, axis):
        offsets = _context_offsets(gap, pixel, context.recipe.wide_context, settings.slices)
    as_acquired = gap > settings.slices.as_acquired_ratio * native or len({case.axis for case in cases}) > 1
    return Preprocessing(
        windows=windows,
        slice_axis=None if as_acquired else axis,
        pixel_mm=rounded(pixel),
        context_mm=tuple(rounded(offset * step) for offset in offsets),
        slab=shape.is_slab,
    ), Inference(step_mm=rounded(least_step))


def rounded(length_mm: float) -> float:
    """Round a length to three significant digits."""
    return float(f"{length_mm:.3g}")


def _context_offsets(gap_mm: float, pixel_mm: float, is_wide: bool, rules: SliceRules) -> Sequence[int]:
    """Choose the context slices. Neighbours help as long as they still show the same structure."""
    if gap_mm <= rules.dense_px * pixel_mm:
        return rules.wide_offsets if is_wide else rules.dense_offsets
    reach = (gap_mm <= rules.near_px * pixel_mm) + is_wide
    return range(-reach, reach + 1)


def _pixel_sizes(cases: Sequence[Fingerprint], axis: int, effort: float, rules: ResolutionRules) -> tuple[float, float]:
    """Return the planned pixel size and the native one: in millimetres or, for 2D images, in shares of the side."""
    units = [case.side(0) if case.is_2d else 1.0 for case in cases]
    pixels = [math.sqrt(in_plane(case.geometry.spacing_mm, axis).prod()) for case in cases]
    native = float(np.median(np.divide(pixels, units)))
    side = float(np.median(np.divide([case.side(axis) for case in cases], units)))
    thinnest = _thinnest(cases, units, axis)
    # Upsampling a nearly isotropic volume makes each of its many slices slower to predict, for no better Dice.
    is_isotropic = not are_single_slices(cases, axis) and slice_gap_mm(cases, axis) <= rules.isotropic_ratio * native
    upsampled_px = rules.isotropic_side_px if is_isotropic else rules.upsampled_side_px * effort**0.12

    # Downsampling saves time and loses detail, so thin structures get less of it. Upsampling adds no detail, but gives
    # a thin structure more tokens.
    downsampled = side / (rules.filled_side_px * (side / thinnest) ** 0.25 * effort**0.08)
    pixel = min(thinnest / rules.thickness_px, max(downsampled, native))
    finest = max(native / rules.most_upsampling, side / upsampled_px)
    pixel = max(pixel, min(finest, native), side / (rules.usual_side_px * effort**0.25))
    pixel = min(pixel, max(thinnest / rules.least_thickness_px, native))
    return max(pixel, side / rules.most_side_px), native


def _thinnest(cases: Sequence[Fingerprint], units: Sequence[float], axis: int) -> float:
    """Return the median in-plane thickness of the thinnest structure, with each case's measured in its unit."""
    medians = []
    for shapes in zip(*(case.shapes for case in cases), strict=True):
        each = zip(shapes, cases, units, strict=True)
        if found := [shape.thickness(case.geometry.spacing_mm, axis) / unit for shape, case, unit in each if shape]:
            medians.append(float(np.median(found)))
    return min(medians)


def intensity_windows(
    cases: Sequence[Fingerprint], channel_names: Sequence[str], settings: PlanningSettings
) -> tuple[Window | None, ...]:
    """Return a fixed window for each CT channel of a volume, and None for every other channel."""
    channels = channel_count(cases)
    names = channel_names if len(channel_names) == channels else [""] * channels

    def is_ct(channel: int) -> bool:
        is_named = "ct" in re.split(r"[^a-z]+", names[channel].lower())
        return is_named or fmean(case.hounsfield[channel] for case in cases) >= settings.ct_share

    return tuple(_ct_window(cases, each) if not cases[0].is_2d and is_ct(each) else None for each in range(channels))


def _ct_window(cases: Sequence[Fingerprint], channel: int) -> Window | None:
    """Return a window that covers the channel's values and is centred on the structures."""
    values = np.concatenate([case.values[channel] for case in cases]).astype(float)
    labelled = np.concatenate([case.labelled_values[channel] for case in cases]).astype(float)
    inner = np.percentile(labelled, [0.5, 99.5])
    low = max(min(np.percentile(values, 0.1), inner[0]), _AIR_HU)
    high = max(np.percentile(values, 99.9), inner[1])
    if high <= low:
        return None
    labelled = labelled.clip(*inner)
    return Window(low=low, high=high, centre=labelled.mean(), spread=max(labelled.std(), (high - low) / 30))
