"""Admitting a new expert: a sample of its scans decides its family, and gives its router features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from graftseg.config.recipe_files import without_paths
from graftseg.datasets import Case
from graftseg.evaluation.numbering import check_against_model
from graftseg.inference.predictor import Predictor
from graftseg.networks.backbones.checkpoints import is_cached
from graftseg.networks.staging import obtain_backbones, whole_encoder
from graftseg.planning.fingerprint import Fingerprint
from graftseg.routing.calibration import Calibration
from graftseg.routing.matching import Match, match_all
from graftseg.routing.placement import Placement, place, stack_for
from graftseg.runtime.errors import GraftsegError
from graftseg.scans import Scan
from graftseg.store.records import Backbone, Expert
from graftseg.training.hierarchy import HierarchyBuilder
from graftseg.training.job import Job
from graftseg.training.preparation import fingerprint
from graftseg.transforms.preprocessing import incompatibility


@dataclass(frozen=True)
class Admission:
    """What is known of a new expert before it is planned."""

    fingerprints: Sequence[Fingerprint]
    """The fingerprints of the sampled scans."""
    matches: Sequence[Sequence[Match]]
    """Each sampled scan's match with every earlier expert."""
    placement: Placement
    hierarchy: HierarchyBuilder
    """It finds how the new structures nest in the family's, from the cases that later stages show it."""
    backbone: Backbone
    calibration: Calibration
    stacks_on: tuple[str, ...]
    """The experts whose LoRA updates lie frozen under the new one, or that share its gate."""
    initial: Expert | None
    """The expert whose weights training starts from. Under a gate, that is the previous expert."""
    replaces: Expert | None
    """The expert from which the new one takes over."""


def admit(job: Job) -> Admission:
    """Fingerprint a sample of the served scans, route each through the model, and choose the family."""
    cache, recipe, start, relative = job.cache, job.recipe, job.start, job.extends or job.replaces
    if recipe.backbone.revision and not cache.model.experts and not is_cached(recipe.backbone):
        job.progress.say(f"Downloading the backbone {recipe.backbone.name} from the Hugging Face hub.")
    backbone, encoder = obtain_backbones(recipe, start, cache, job.writer)
    whole = partial(whole_encoder, encoder, recipe, start, cache, job.writer)
    calibration = Calibration(encoder, whole, recipe.router, len(job.served.cases), cache)
    matches: list[list[Match]] = []

    def route(case: Case, scan: Scan) -> None:
        if relative and (reason := incompatibility(scan, relative.plan.preprocessing)):
            raise GraftsegError(f"{case.images[0]}: cannot join the family of '{relative.name}', since {reason}.")
        matches.append(match_all(scan, cache))
        calibration.add(case, scan, case.patient)

    fingerprints = fingerprint(job.served, job.request.budget, job.progress, route)
    # An adapted expert joins the family that it starts from only if that family accepts some of the scans.
    accepting = {match.expert.family for each in matches for match in each if match.accepts}
    joined = job.replaces or (start if start and start.family in accepting else None)
    placement = place(cache, job.name, job.structures, matches, calibration, job.extends, joined, bool(job.replaces))
    if job.labelled and job.replaces:
        dataset = replace(job.labelled.dataset, cases=job.labelled.cases)
        check_against_model(dataset, placement.names, Predictor(cache, job.replaces.name))
    stacks_on = start.stacks_on if start else stack_for(cache.model, without_paths(recipe), backbone, placement.family)
    initial = start or (cache.model.expert(stacks_on[-1]) if recipe.gate and stacks_on else None)
    replaces = joined if placement.relatives else start
    hierarchy = HierarchyBuilder(job, placement)
    return Admission(fingerprints, matches, placement, hierarchy, backbone, calibration, stacks_on, initial, replaces)
