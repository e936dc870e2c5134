"""The rules that turn fingerprints and a budget into a plan. docs/plan.md explains each."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from graftseg.config.budget import Budget
from graftseg.config.plan import Augmentation, Plan, View
from graftseg.config.recipe import Recipe
from graftseg.networks.segmenter import STRIDE
from graftseg.planning.fingerprint import Fingerprint
from graftseg.planning.mirroring import has_no_upright, may_mirror
from graftseg.planning.preprocessing import make_view
from graftseg.planning.roi import plan_locating
from graftseg.planning.shapes import Measured, drawn_shapes, in_plane, is_mostly_whole
from graftseg.runtime.devices import Compute
from graftseg.runtime.errors import GraftsegError
from graftseg.transforms.lesion_synthesis import Lesion

_CROP_PX = 112
_CROPS_PER_CORE_MINUTE = 900  # nominal, so that a plan does not depend on the machine's load
_USUAL_BATCH = 6
_MANY_STRUCTURES = 5
_SYNTHETIC = 0.22
_WARP_PX = 2.5
SMOOTHING_STEPS = 0.8
_SHARING_PX = 2.0
_TIMID_THRESHOLD = 0.4
_CORES_PER_GPU = 32
_CARD_CROP_PX = 160
_CARD_BATCH = 32  # one process reads no more while the card computes
_BYTES_PER_PX, _BYTES_PER_LABEL_PX = 8000, 100  # generous, for a backbone of ViT-B's size


def with_length(budget: Budget, structures: int, cases: int, compute: Compute) -> Budget:
    """The budget, with a length picked if the user gave none."""
    if budget.minutes or budget.steps:
        return budget
    on_one_core = min(8 + 1.5 * structures, 60) * min(max(cases / 100, 1) ** 0.25, 3)
    return replace(budget, minutes=max(2, round(on_one_core / _cores(compute) ** 0.75)))


def batch_for(recipe: Recipe, budget: Budget, compute: Compute) -> int:
    """A team's members take equal shares of it."""
    batch = recipe.schedule.batch or min(round(_USUAL_BATCH * float(_effort(budget, compute) ** 0.28)), 64)
    return math.ceil(batch / compute.team.size) * compute.team.size


def make_plan(
    prints: Sequence[Fingerprint],
    names: Sequence[str],
    channel_names: Sequence[str],
    cases: int,
    budget: Budget,
    compute: Compute,
    recipe: Recipe,
    earlier: Plan | None = None,
    fills_card: bool = False,
) -> Plan:
    """`earlier` is given when training goes on from stored weights, which fix the view and the decoder.

    `fills_card` where crops are made on the device, so that on a GPU more and larger ones take no longer.
    """
    if recipe.draws_slabs and prints[0].is_picture:
        raise GraftsegError(f"The recipe '{recipe.name}' is for volumes, and these are pictures. Leave --recipe out.")
    crops, effort = _crops(budget, compute), _effort(budget, compute)
    axis = _axis(prints, earlier.view if earlier else None)
    # A slab costs as much as dozens of crops, so its size never grows with the budget.
    sized_for = min(effort, 1) if recipe.draws_slabs else effort
    view = earlier.view if earlier else make_view(prints, channel_names, axis, sized_for, recipe)
    scales = [
        in_plane(p.geometry.spacing_mm, axis) / (view.pixel_mm or p.side(0) / (view.side_px or 1)) for p in prints
    ]
    slice_px = np.median([in_plane(p.geometry.shape, axis) * s for p, s in zip(prints, scales, strict=True)], 0)
    spans_px = [in_plane(p.span, axis) * s for p, s in zip(prints, scales, strict=True) if any(p.shapes)]
    # A crop that nearly covers the slice may as well show all of it.
    card_bytes = compute.card_bytes if fills_card and not recipe.draws_slabs else 0
    crop = _CARD_CROP_PX if card_bytes else _CROP_PX * max(sized_for, 1) ** 0.05
    crop = math.sqrt(slice_px.prod()) if slice_px.prod() < 2 * crop**2 else crop
    crop_px = max(round(crop / STRIDE), 2) * STRIDE
    batch = batch_for(recipe, budget, compute)
    if card_bytes and not recipe.schedule.batch:
        fitting = int(card_bytes / 2 / crop_px**2 / (_BYTES_PER_PX + _BYTES_PER_LABEL_PX * len(names)))
        batch = min(max(fitting, 2), _CARD_BATCH) * compute.team.size
    # How many crops it takes to show every labelled part of every case once, and how often that will happen.
    slices = np.median([each.span[axis] for each in prints if any(each.shapes)])
    crops_per_pass = cases * slices * max(np.median(spans_px, 0).prod() / crop_px**2, 1)
    mirror = may_mirror(prints, names, axis)
    any_way_up = mirror and prints[0].is_picture and has_no_upright(prints)
    # Flips follow from the labels at hand, so they are never inherited, and never suit a pass shared with others.
    count = 1 if recipe.gate else 4 if any_way_up else 2 if mirror and view.is_for_pictures else 1
    return Plan(
        view=view.model_copy(update={"flips": ((), (-1,), (-2,), (-1, -2))[:count], "locating": None}),
        crop_px=crop_px,
        batch=batch,
        focus=0.8,
        synthetic=_SYNTHETIC if view.is_for_pictures else 0.0,
        augmentation=_augmentation(crops / crops_per_pass, mirror, any_way_up, view),
        minutes=budget.minutes,
        steps=budget.steps,
        decoder_layers=earlier.decoder_layers if earlier else 1 + (len(names) >= _MANY_STRUCTURES),
    )


def with_anatomy(
    plan: Plan,
    prints: Sequence[Fingerprint],
    measured: Sequence[Measured],
    names: Sequence[str],
    parents: Mapping[str, str],
    lesions: Sequence[Lesion],
    recipe: Recipe,
) -> Plan:
    """The plan, with what only all cases and the nesting show. `names` include the guides'."""
    view, axis = plan.view, _axis(prints, plan.view)
    locating = None
    if not (recipe.gate or view.slab):
        locating = plan_locating(measured, names, parents, view, axis, plan.crop_px, has_lesions=bool(lesions))
    smoothing_mm = 0.0 if lesions else _smoothing_mm(view, measured, axis)
    # Among many organs the small ones are drawn too timidly, and smoothing wears their ends away.
    threshold = _TIMID_THRESHOLD if smoothing_mm and len(names) >= _MANY_STRUCTURES else 0.5
    is_levelled = locating and len({each.organ for each in lesions}) == 1 and all(e.is_guided for e in lesions)
    seeing = {
        "locating": locating,
        "smoothing_mm": smoothing_mm,
        "threshold": min(threshold, view.threshold) if recipe.gate else threshold,  # it serves the earlier experts too
        "sharing_mm": 0.0 if recipe.gate else _sharing_mm(view, smoothing_mm),
        "levelled_by": names[lesions[0].organ] if is_levelled else None,
    }
    warp_px = 0.0 if lesions else plan.augmentation.warp_px
    planting = {"planted": tuple(names[lesion.structure] for lesion in lesions), "warp_px": warp_px}
    return plan.model_copy(
        update={"view": view.model_copy(update=seeing), "augmentation": plan.augmentation.model_copy(update=planting)}
    )


def _smoothing_mm(view: View, measured: Sequence[Measured], axis: int) -> float:
    """None if any structure is scattered or short, since blurring would erase a piece that is one slice thick."""
    if view.slab or len(view.context_mm) == 1:
        return 0.0
    step_mm = min(offset for offset in view.context_mm if offset > 0)
    for index in range(len(measured[0].shapes)):
        lengths = [s.extent[axis] * case.geometry.spacing_mm[axis] for case in measured if (s := case.shapes[index])]
        if lengths and (np.median(lengths) < 4 * step_mm or not is_mostly_whole(drawn_shapes(measured, index))):
            return 0.0
    return round(SMOOTHING_STEPS * step_mm, 2)


def _sharing_mm(view: View, smoothing_mm: float) -> float:
    """What allows smoothing allows this: no structure is scattered or short, so none can lie between two slices."""
    return round(_SHARING_PX * (view.pixel_mm or 0), 2) if smoothing_mm else 0.0


def _augmentation(passes: float, mirror: bool, any_way_up: bool, view: View) -> Augmentation:
    """The more often each case is seen, the more it is changed."""
    strength = round(min(max((passes / 8) ** 0.22, 0.8), 1.45), 2)
    is_solid = len(view.context_mm) > 1  # its slices are much alike, so they count for fewer
    strength = min(max(strength, 1), 1.2) if is_solid else strength
    turns_freely = any_way_up or (mirror and view.is_for_pictures and strength > 1.3)
    return Augmentation(
        rotation_deg=180 if turns_freely else 25 * strength,
        zoom=strength / 4,
        mirror=mirror,
        tone=strength,
        warp_px=_WARP_PX * strength * is_solid,
    )


def _axis(prints: Sequence[Fingerprint], view: View | None) -> int:
    if view and view.slice_axis is not None:
        return view.slice_axis
    return Counter(each.axis for each in prints).most_common(1)[0][0]


def _crops(budget: Budget, compute: Compute) -> float:
    return (budget.steps or 0) * _USUAL_BATCH + (budget.minutes or 0) * _cores(compute) * _CROPS_PER_CORE_MINUTE


def _effort(budget: Budget, compute: Compute) -> float:
    """1 is five minutes on two cores."""
    return max(_crops(budget, compute) / (10 * _CROPS_PER_CORE_MINUTE), 0.25)


def _cores(compute: Compute) -> int:
    return compute.team.size * (compute.threads if compute.device.type == "cpu" else _CORES_PER_GPU)
