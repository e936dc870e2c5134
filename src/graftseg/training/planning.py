"""The rules that turn fingerprints and a budget into a plan. docs/plan.md explains each."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from graftseg.devices import Compute
from graftseg.networks.segmenter import STRIDE
from graftseg.store.plan import Augmentation, Locating, Plan, View, Window
from graftseg.training.budget import Budget
from graftseg.training.fingerprint import Fingerprint

_CROP_PX = 112
_THICKNESS_PX = 6.5  # how thick the thinnest structure should look
_SIDE_PX = 104  # of a slice that one structure fills
_ENLARGED_SIDE_PX = 224
_MOST_SIDE_PX = 320  # unless that would leave a structure thinner than the next
_LEAST_THICKNESS_PX = 2.0
_LARGEST_SIDE_PX = 2048
_MOST_ENLARGED = 2.0
_CROPS_PER_CORE_MINUTE = 900  # nominal, so that a plan does not depend on the machine's load
_USUAL_BATCH = 6
_CORES_PER_GPU = 32
_SIDES = re.compile(r"left|right|(?<![a-z])(l|r|lt|rt|sin|dex)(?![a-z])", re.IGNORECASE)


def with_length(budget: Budget, structures: int, cases: int, compute: Compute) -> Budget:
    """The budget, with a length picked if the user gave none."""
    if budget.minutes or budget.steps:
        return budget
    on_one_core = min(8 + 1.5 * structures, 60) * min(max(cases / 100, 1) ** 0.25, 3)
    return replace(budget, minutes=max(2, round(on_one_core / _cores(compute) ** 0.75)))


def make_plan(
    prints: Sequence[Fingerprint],
    names: Sequence[str],
    channel_names: Sequence[str],
    cases: int,
    budget: Budget,
    compute: Compute,
    batch: int | None = None,
    view: View | None = None,
) -> Plan:
    """`batch` is the recipe's, if it sets one. `view` is given when training goes on from stored weights."""
    crops = (budget.steps or 0) * _USUAL_BATCH + (budget.minutes or 0) * _cores(compute) * _CROPS_PER_CORE_MINUTE
    effort = max(crops / (10 * _CROPS_PER_CORE_MINUTE), 0.25)  # 1 is five minutes on two cores
    axis = Counter(each.axis for each in prints).most_common(1)[0][0]
    axis = axis if view is None or view.slice_axis is None else view.slice_axis
    mirror = _may_mirror(prints, names, axis)
    any_way_up = mirror and prints[0].is_picture and _has_no_upright(prints)
    planned = view or _view(prints, channel_names, axis, effort)
    scales = [_in_plane(each.geometry.spacing_mm, axis) / _pixel(each, planned) for each in prints]
    slice_px = np.median([_in_plane(p.geometry.shape, axis) * s for p, s in zip(prints, scales, strict=True)], 0)
    spans_px = [_in_plane(_span(p), axis) * s for p, s in zip(prints, scales, strict=True) if any(p.shapes)]
    # A crop that nearly covers the slice may as well show all of it.
    crop = _CROP_PX * max(effort, 1) ** 0.05
    crop = math.sqrt(slice_px.prod()) if slice_px.prod() < 2 * crop**2 else crop
    crop_px = max(round(crop / STRIDE), 2) * STRIDE
    is_compact = np.maximum(np.median(spans_px, 0) + 2 * STRIDE, crop_px).prod() < 0.5 * slice_px.prod()
    # These two follow from the labels at hand, so they are never inherited with a view.
    flips = ((), (-1,), (-2,), (-1, -2))[: 4 if any_way_up else 2 if mirror and planned.is_for_pictures else 1]
    locating = _locating(prints, axis, crop_px) if is_compact and not planned.is_for_pictures else None
    # How many crops it takes to show every labelled part of every case once, and how often that will happen.
    slices = np.median([_span(each)[axis] for each in prints if any(each.shapes)])
    crops_per_pass = cases * slices * max(np.median(spans_px, 0).prod() / crop_px**2, 1)
    passes = crops / crops_per_pass
    return Plan(
        view=planned.model_copy(update={"flips": flips, "locating": locating}),
        crop_px=crop_px,
        batch=batch or min(round(_USUAL_BATCH * effort**0.28), 64),
        focus=0.8,
        augmentation=_augmentation(passes, mirror, any_way_up, planned.is_for_pictures),
        minutes=budget.minutes,
        steps=budget.steps,
    )


def _augmentation(passes: float, mirror: bool, any_way_up: bool, is_for_pictures: bool) -> Augmentation:
    """The more often each case is seen, the more it is changed."""
    strength = round(min(max((passes / 8) ** 0.22, 0.8), 1.45), 2)
    turns_freely = any_way_up or (mirror and is_for_pictures and strength > 1.3)
    return Augmentation(
        rotation_deg=180 if turns_freely else 25 * strength, zoom=strength / 4, mirror=mirror, tone=strength
    )


def _span(each: Fingerprint) -> NDArray[np.float64]:
    """The size in voxels of the box around all of a case's structures."""
    centres = np.array([shape.centre for shape in each.shapes if shape]) * each.geometry.shape / 2
    halves = np.array([shape.extent for shape in each.shapes if shape]) / 2
    span: NDArray[np.float64] = (centres + halves).max(0) - (centres - halves).min(0)
    return span


def _locating(prints: Sequence[Fingerprint], axis: int, crop_px: int) -> Locating | None:
    """Only for structures that every case has in one piece, and at a gap that cuts the shortest twice."""
    if not all(shape and shape.is_whole for each in prints for shape in each.shapes):
        return None
    lengths = [s.extent[axis] * p.geometry.spacing_mm[axis] for p in prints for s in p.shapes if s]
    return Locating(gap_mm=round(min(lengths) / 2, 1), window_px=crop_px + STRIDE)


def _cores(compute: Compute) -> int:
    return compute.threads if compute.device.type == "cpu" else _CORES_PER_GPU


def _in_plane(values: Sequence[float] | NDArray[np.float64], axis: int) -> NDArray[np.float64]:
    return np.delete(np.array(values, float), axis)


def _side(each: Fingerprint, axis: int) -> float:
    """The side of a square with a slice's area: in millimetres or, for a picture, in its pixels."""
    return math.sqrt(_in_plane(np.multiply(each.geometry.shape, each.geometry.spacing_mm), axis).prod())


def _pixel(each: Fingerprint, view: View) -> float:
    return view.pixel_mm or _side(each, 0) / (view.side_px or 1)


def _view(prints: Sequence[Fingerprint], channel_names: Sequence[str], axis: int, effort: float) -> View:
    channels = max(len(each.values) for each in prints)
    # Pictures have no scale, so their lengths are taken as shares of their side.
    units = [_side(each, 0) if each.is_picture else 1.0 for each in prints]
    pixels = [math.sqrt(_in_plane(each.geometry.spacing_mm, axis).prod()) for each in prints]
    native = float(np.median(np.divide(pixels, units)))
    side = float(np.median([_side(each, axis) / unit for each, unit in zip(prints, units, strict=True)]))
    thinnest = _thinnest(prints, units, axis)
    # Shrinking saves time and costs detail, so thin structures get less of it. Enlarging adds no detail,
    # but gives a thin structure more tokens.
    shrunk = side / (_SIDE_PX * (side / thinnest) ** 0.25 * effort**0.08)
    pixel = min(thinnest / _THICKNESS_PX, max(shrunk, native))
    finest = max(native / _MOST_ENLARGED, side / (_ENLARGED_SIDE_PX * effort**0.12))
    pixel = max(pixel, min(finest, native), side / (_MOST_SIDE_PX * effort**0.25))
    pixel = max(min(pixel, max(thinnest / _LEAST_THICKNESS_PX, native)), side / _LARGEST_SIDE_PX)
    if prints[0].is_picture:
        return View(windows=(None,) * channels, side_px=round(1 / pixel))
    gap = float(np.median([each.geometry.spacing_mm[axis] for each in prints]))
    is_flat = all(each.geometry.shape[axis] == 1 for each in prints)
    # Neighbours help while they still show the same structure, and differ enough to be worth showing.
    reach = max(gap, 1.5 * pixel)
    offsets = range(1) if is_flat or gap > 4 * pixel else range(-2, 3) if gap <= 2 * pixel else range(-1, 2)
    as_acquired = gap > 5 * native or len({each.axis for each in prints}) > 1
    names = channel_names if len(channel_names) == channels else [""] * channels
    return View(
        windows=tuple(_window(prints, channel, name) for channel, name in enumerate(names)),
        slice_axis=None if as_acquired else axis,
        pixel_mm=float(f"{pixel:.3g}"),
        context_mm=tuple(float(f"{offset * reach:.3g}") for offset in offsets),
    )


def _thinnest(prints: Sequence[Fingerprint], units: Sequence[float], axis: int) -> float:
    """The least, over structures, of the median thickness within a slice: twice the area over the perimeter."""
    medians = []
    for shapes in zip(*(each.shapes for each in prints), strict=True):
        found = []
        for shape, each, unit in zip(shapes, prints, units, strict=True):
            if shape:
                # Counting faces overstates a smooth outline by 4 / pi.
                outline = _in_plane(shape.faces / each.geometry.spacing_mm, axis).sum() * math.pi / 4
                found.append(2 * shape.voxels / max(outline, 1e-9) / unit)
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


def _may_mirror(prints: Sequence[Fingerprint], names: Sequence[str], axis: int) -> bool:
    """Only if no name speaks of a side, and no structure keeps to one side of the scan or of another."""
    if any(_SIDES.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)) for name in names):
        return False
    across = np.array([[_in_plane(s.centre, axis)[1] if s else np.nan for s in p.shapes] for p in prints])
    from_others = across[:, :, None] - across[:, None, :]
    places = np.concatenate([across, from_others.reshape(len(prints), -1)], 1)
    seen = np.isfinite(places).sum(0).clip(1)
    # A side counts when it is kept to in most cases, by more than a centred structure would wander.
    lean = np.abs(np.nansum(np.sign(places) * (np.abs(places) > 0.05), 0)) / seen
    return bool((lean < 0.6).all())


def _has_no_upright(prints: Sequence[Fingerprint]) -> bool:
    """Whether the mean picture looks the same when turned, as skin and cells do and anatomy does not."""
    thumbnails = torch.stack([each.thumbnail for each in prints])
    if len(thumbnails) < 2:
        return False
    mean = thumbnails.mean(0)
    change = (mean - mean.rot90()).square().mean() / thumbnails.var(0).mean().clamp(min=1e-6)
    return bool(change < 0.15 + 4 / len(thumbnails))
