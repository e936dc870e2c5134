"""Refusing the overrides that would break a run, or that would have no effect on it."""

from collections.abc import Sequence

from graftseg.config.plan import Plan
from graftseg.networks.contract import STRIDE
from graftseg.networks.decoders import input_shape
from graftseg.planning.context import PlanningContext
from graftseg.planning.fingerprint import Fingerprint, channel_count
from graftseg.runtime.errors import GraftsegError
from graftseg.store.records import Expert, Structure

_FOR_2D = "side_px", "content_share", "synthetic"
_FOR_VOLUMES = "pixel_mm", "slice_axis", "context_mm", "step_mm", "smoothing_mm", "sharing_mm"
_SWITCHED_OFF = None, 0, (0,)


def check_overrides(
    context: PlanningContext, fingerprints: Sequence[Fingerprint], initial: Expert | None, has_labels: bool
) -> None:
    """Refuse the overrides that do not suit the scans, the network, or the weights of the `initial` expert."""
    recipe, overrides, is_2d = context.recipe, context.overrides, fingerprints[0].is_2d
    given = {name for key, value in overrides.values.items() if value not in _SWITCHED_OFF for name in key.split(".")}
    for applies, names, subject in (
        (is_2d, _FOR_VOLUMES, "2D images"),
        (not is_2d, _FOR_2D, "volumes"),
        (not has_labels, ("synthetic",), "a run without labelled scans"),
        (input_shape(recipe).is_slab, ("context_mm", "sharing_mm"), "a 3D network"),
        (recipe.decoder.kind != "unet", ("decoder_layers",), f"the decoder '{recipe.decoder.kind}'"),
        (recipe.has_cycle, ("self_training",), f"the recipe '{recipe.name}'"),
    ):
        if applies and (unused := given.intersection(names)):
            raise GraftsegError(f"--set {min(unused)}: this key does not apply to {subject}. Leave it out.")

    if overrides.get("crop_px", 0) == STRIDE:  # batch normalisation needs more than one token
        raise GraftsegError(f"--set crop_px={STRIDE}: such a crop is a single token. Give {2 * STRIDE} or more.")
    channels = initial.plan.preprocessing.channels if initial and has_labels else channel_count(fingerprints)
    if len(overrides.get("preprocessing.windows", [None] * channels)) != channels:
        raise GraftsegError(f"--set windows: give one for each of the {channels} channel(s).")

    def fixed_by_weights(plan: Plan) -> object:
        return plan.decoder_layers, plan.preprocessing if recipe.gate else len(plan.preprocessing.context_mm)

    if initial and fixed_by_weights(context.overridden(initial.plan)) != fixed_by_weights(initial.plan):
        raise GraftsegError(
            f"The new expert starts from the weights of '{initial.name}', so --set cannot change decoder_layers, the "
            "number of context slices or, under a gate, the preprocessing."
        )


def final_plan(derived: Plan, heads: Sequence[Structure], context: PlanningContext) -> Plan:
    """Apply all overrides to the `derived` plan, and refuse those that do not suit the structures."""
    plan, names = context.overridden(derived, is_final=True), [head.name for head in heads]
    if unknown := plan.named_structures - set(names):
        raise GraftsegError(f"--set: there is no structure '{min(unknown)}'. Choose from: {', '.join(names)}.")
    if unknown := set(plan.augmentation.synthetic_lesions) - set(derived.augmentation.synthetic_lesions):
        raise GraftsegError(
            f"--set synthetic_lesions: '{min(unknown)}' is not a lesion that stands out in an organ. Leave it out."
        )
    if plan.inference.normalising_organ not in (None, derived.inference.normalising_organ):
        raise GraftsegError(
            "--set normalising_organ: scans can be normalised only by the one organ that gets synthetic lesions, and "
            "only with a region of interest. Give null, or leave the key out."
        )
    roi, is_set = plan.inference.roi, any(key.startswith("inference.roi") for key in context.overrides.values)
    if is_set and roi and not roi.frame and not all(head.single_component for head in heads):
        raise GraftsegError(
            "--set roi: a structure may have several components, so not all of them can be found in a coarse pass. "
            "Name the organs that bound the region in roi.frame."
        )
    return plan
