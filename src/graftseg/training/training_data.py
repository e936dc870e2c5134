"""The plan and the cached cases. They are made together, since the plan's later rules need all of the labels.

`learn` caches labelled cases. `adapt --source` caches those too, and then its unlabelled ones. `adapt --from` has only
unlabelled cases, so it takes the plan and the heads from its expert.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np
from pydantic import ValidationError

from graftseg.config.base import describe_faults
from graftseg.config.plan import Plan
from graftseg.datasets import Case
from graftseg.planning.adaptation import check_kind, plan_for_target, plan_from_expert, shared_plan, source_windows
from graftseg.planning.checks import check_overrides, final_plan
from graftseg.planning.lesions import find_lesions
from graftseg.planning.preprocessing import intensity_windows
from graftseg.planning.rules import make_plan, with_anatomy
from graftseg.routing.placement import renamed_for_family
from graftseg.runtime.errors import GraftsegError
from graftseg.scans import Scan
from graftseg.store.records import Structure
from graftseg.training.admission import Admission
from graftseg.training.auxiliary_labels import AuxiliaryLabels
from graftseg.training.cases import LabelledCases
from graftseg.training.heads import describe_heads, with_more_cleanup
from graftseg.training.job import Job
from graftseg.training.preparation import Prepared, fingerprint, prepare
from graftseg.transforms.label_codes import EncodedLabels
from graftseg.transforms.lesion_synthesis import Lesion
from graftseg.transforms.slice_cache import SliceCache


@dataclass(frozen=True)
class TrainingData:
    """The plan, and the cases that the network is trained on. `heads` end with any auxiliary structures."""

    plan: Plan
    heads: Sequence[Structure]
    parents: dict[str, str]
    labelled: Prepared | None = None
    unlabelled: Prepared | None = None
    lesions: Sequence[Lesion] = ()


def plan_and_prepare(job: Job, admission: Admission, stack: ExitStack) -> TrainingData:
    """Make the plan, and read the cases into slice caches, which `stack` closes."""
    steps = _Steps(job, admission, stack)
    try:
        check_overrides(job.planning, admission.fingerprints, admission.initial, bool(job.labelled))
        if job.labelled and not job.unlabelled:
            return steps.for_learning(job.labelled)
        return steps.with_target(steps.from_source(job.labelled) if job.labelled else steps.from_expert())
    except ValidationError as error:
        raise GraftsegError(
            f"No plan can be made for these scans ({describe_faults(error)}). Check their spacing, and any --set."
        ) from error


@dataclass(frozen=True)
class _Steps:
    """The steps of `plan_and_prepare`. A run that resumes keeps the plan of its checkpoint."""

    job: Job
    admission: Admission
    stack: ExitStack

    def for_learning(self, cases: LabelledCases) -> TrainingData:
        """Plan from the labelled cases and cache them. The family's predictions add nesting and auxiliary labels."""
        job, admission = self.job, self.admission
        hierarchy, fingerprints = admission.hierarchy, admission.fingerprints
        names, settings = admission.placement.names, job.recipe.planning
        earlier, count = admission.initial.plan if admission.initial else None, len(cases.training_cases)
        plan = job.checkpoint.plan or make_plan(
            fingerprints, names, cases.dataset.channel_names, count, job.planning, earlier, fills_gpu=True
        )
        self._announce(plan)

        hierarchy.compare_typical_cases(cases, fingerprints)
        seconds = job.budget.share_s(settings.nesting.auxiliary_share)
        auxiliary = AuxiliaryLabels(hierarchy, hierarchy.parents(fingerprints, {}), admission.matches, seconds)
        names += tuple(each.name for each in auxiliary.structures)

        def add_labels(case: Case, scan: Scan, labels: EncodedLabels) -> EncodedLabels:
            if cases.is_trained_on(case):
                hierarchy.add(case, scan, labels)
            return auxiliary.add(case, scan, labels, is_wanted=cases.is_trained_on(case))

        cache, budget, calibration = self._cache(plan), job.request.budget, admission.calibration
        prepared = prepare(cases, cache, len(names), fingerprints, budget, job.progress, calibration, add_labels)

        parents = hierarchy.parents(prepared.measured, auxiliary.parents)
        heads = describe_heads(job, admission.placement, auxiliary.structures, prepared, parents)
        wanted = job.overrides.get("augmentation.synthetic_lesions", names)
        found = find_lesions(prepared.training, prepared.measured, names, parents, settings)
        lesions = [lesion for lesion in found if names[lesion.structure] in wanted]
        plan = with_anatomy(plan, fingerprints, prepared.measured, names, parents, lesions, job.recipe, job.overrides)
        for name in plan.augmentation.synthetic_lesions:
            job.progress.say(f"Training adds synthetic examples of '{name}'.")
        return TrainingData(final_plan(plan, heads, job.planning), heads, parents, prepared, lesions=lesions)

    def from_source(self, cases: LabelledCases) -> TrainingData:
        """Plan for both the labelled source and the target, and cache the source with its own intensity windows."""
        job, admission, context = self.job, self.admission, self.job.planning
        names, channel_names, budget = admission.placement.names, cases.dataset.channel_names, job.request.budget
        source, target = fingerprint(cases, budget, job.progress), admission.fingerprints
        check_kind(source[0].is_2d, target, "the source")
        plan = make_plan(source, names, channel_names, len(cases.cases), context)
        earlier = admission.initial.plan if admission.initial else None
        plan = job.checkpoint.plan or shared_plan(plan, source, target, earlier, context)
        windows = source_windows(intensity_windows(source, channel_names, context.settings), target, context)
        plan = plan.replace(preprocessing=plan.preprocessing.replace(windows=windows))

        prepared = prepare(cases, self._cache(plan), len(names), source, budget, job.progress, None)
        parents = admission.hierarchy.parents(prepared.measured, {})
        heads = describe_heads(job, admission.placement, (), prepared, parents)
        plan = with_anatomy(plan, source, prepared.measured, names, parents, (), job.recipe, job.overrides)
        return TrainingData(plan, heads, parents, prepared)

    def from_expert(self) -> TrainingData:
        """Take the plan and the heads from the expert that training starts from."""
        assert self.job.start
        expert = renamed_for_family(self.job.start, self.admission.placement.relatives)
        check_kind(expert.plan.preprocessing.is_2d, self.admission.fingerprints, f"'{expert.name}'")
        names = {head.name for head in expert.heads}
        nesting = {inner: outer for inner, outer in expert.parents.items() if {inner, outer} <= names}
        plan = plan_from_expert(expert.plan, self.job.planning)
        return TrainingData(plan, expert.heads, self.admission.hierarchy.parents((), nesting))

    def with_target(self, data: TrainingData) -> TrainingData:
        """Change the source's plan to one for the unlabelled scans, and cache those."""
        job, admission = self.job, self.admission
        heads = [with_more_cleanup(head, data.parents) for head in data.heads]
        fixed = job.start.plan.preprocessing if job.start and job.labelled else None
        plan = plan_for_target(data.plan, admission.fingerprints, heads, fixed, job.planning)
        plan = job.checkpoint.plan or final_plan(plan, heads, job.planning)
        self._announce(plan)
        cache, budget = self._cache(plan), job.request.budget
        unlabelled = prepare(job.served, cache, len(heads), (), budget, job.progress, admission.calibration)
        return replace(data, plan=plan, heads=heads, unlabelled=unlabelled)

    def _cache(self, plan: Plan) -> SliceCache:
        """Open a slice cache. Under torchrun, each process on this machine needs room for a copy of it."""
        rng, copies = np.random.default_rng(self.job.request.seed), self.job.cache.compute.processes.local_size
        return self.stack.enter_context(SliceCache(plan.preprocessing, rng, copies))

    def _announce(self, plan: Plan) -> None:
        self.job.progress.say(*self.admission.placement.notes, f"Plan: {plan.describe()}; {self.job.cache.compute}.")
