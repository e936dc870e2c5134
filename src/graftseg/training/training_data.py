"""The plan and the cached cases. They are made together, since the plan's later rules need all of the labels."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from graftseg.config.plan import Plan
from graftseg.datasets import Case
from graftseg.planning.adaptation import check_kind, plan_for_target, shared_plan, source_windows
from graftseg.planning.fingerprint import Fingerprint
from graftseg.planning.lesions import find_lesions
from graftseg.planning.rules import batch_for, make_plan, with_anatomy
from graftseg.routing.placement import renamed_for_family
from graftseg.runtime.errors import GraftsegError
from graftseg.scans import Scan
from graftseg.store.records import Structure
from graftseg.training.admission import Admission
from graftseg.training.auxiliary_labels import AuxiliaryLabels
from graftseg.training.cases import LabelledCases
from graftseg.training.heads import describe_heads
from graftseg.training.hierarchy import HierarchyBuilder
from graftseg.training.job import Job
from graftseg.training.preparation import Prepared, fingerprint, prepare
from graftseg.transforms.label_codes import EncodedLabels
from graftseg.transforms.lesion_synthesis import Lesion
from graftseg.transforms.slice_cache import SliceCache


@dataclass(frozen=True)
class TrainingData:
    """`heads` are the data's structures, then any auxiliary ones."""

    plan: Plan
    heads: Sequence[Structure]
    parents: dict[str, str]
    labelled: Prepared | None = None
    unlabelled: Prepared | None = None
    lesions: Sequence[Lesion] = ()


def plan_and_prepare(job: Job, admission: Admission, hierarchy: HierarchyBuilder, stack: ExitStack) -> TrainingData:
    """Make the plan, and read the cases into slice caches, which `stack` closes."""
    data = _from_labels(job, admission, hierarchy, stack) if job.labelled else _from_expert(job, admission, hierarchy)
    if not job.unlabelled:
        return replace(data, plan=_finished(data.plan, data, job, admission))
    heads = _with_more_cleanup(data.heads, data.parents)
    fixed = job.start.plan.preprocessing if job.start and job.labelled else None
    plan = job.checkpoint.plan or _finished(
        plan_for_target(data.plan, admission.prints, heads, fixed), data, job, admission
    )
    _announce(plan, job, admission)
    cache = stack.enter_context(SliceCache(plan.preprocessing, np.random.default_rng(job.request.seed)))
    unlabelled = prepare(job.unlabelled, cache, len(heads), job.request.budget, job.progress, admission.calibration)
    return replace(data, plan=plan, heads=heads, unlabelled=unlabelled)


def _from_labels(job: Job, admission: Admission, hierarchy: HierarchyBuilder, stack: ExitStack) -> TrainingData:
    """Plan from the labelled cases and cache them. Only if they are of the served kind can the family label them too."""
    cases, placement, is_served = job.labelled, admission.placement, not job.unlabelled
    assert cases
    prints = admission.prints if is_served else fingerprint(cases, job.request.budget, job.progress)
    plan = _first_plan(job, cases, prints, admission)
    if is_served:
        _announce(plan, job, admission)
        hierarchy.compare_typical_cases(cases, prints)
    parents = hierarchy.parents(prints, {}) if is_served else {}
    auxiliary = AuxiliaryLabels(hierarchy, parents, admission.matches, job.budget)
    names = [*placement.names, *(each.name for each in auxiliary.structures)]

    def add_labels(case: Case, scan: Scan, labels: EncodedLabels) -> EncodedLabels:
        if is_served and cases.is_trained_on(case):
            hierarchy.add(case, scan, labels)
        return auxiliary.add(case, scan, labels, is_wanted=cases.is_trained_on(case))

    rng, copies = np.random.default_rng(job.request.seed), job.cache.compute.processes.local_size
    cache = stack.enter_context(SliceCache(plan.preprocessing, rng, copies))
    calibration = admission.calibration if is_served else None
    prepared = prepare(cases, cache, len(names), job.request.budget, job.progress, calibration, add_labels)

    parents = hierarchy.parents(prepared.measured, auxiliary.parents)
    lesions = find_lesions(prepared.training, prepared.measured, names, parents) if is_served else []
    wanted = job.overrides.get("augmentation.synthetic_lesions", names)
    lesions = [lesion for lesion in lesions if names[lesion.structure] in wanted]
    plan = with_anatomy(plan, prints, prepared.measured, names, parents, lesions, job.recipe, job.overrides)
    for name in plan.augmentation.synthetic_lesions:
        job.progress.say(f"Training adds synthetic examples of '{name}'.")
    heads = describe_heads(job.structures, placement, auxiliary.structures, prepared, parents)
    return TrainingData(plan, heads, parents, prepared, lesions=lesions)


def _first_plan(job: Job, cases: LabelledCases, prints: Sequence[Fingerprint], admission: Admission) -> Plan:
    """Make the part of the plan that the fingerprint decides. Its preprocessing is for the labelled cases."""
    earlier, target = admission.initial.plan if admission.initial else None, admission.prints
    rules = partial(make_plan, prints, admission.placement.names, cases.dataset.channel_names)
    context = job.budget, job.cache.compute, job.recipe, job.overrides
    if not job.unlabelled:
        plan = job.checkpoint.plan or rules(len(cases.training_cases), *context, earlier, fills_card=True)
        return job.overrides.apply(plan, skipping=("inference.roi",))
    check_kind(prints[0].is_2d, target, "the source")
    plan = rules(len(cases.cases), *context)
    windows = source_windows(plan.preprocessing, target)
    if earlier:
        kept = ("preprocessing", "inference", "decoder_layers", "crop_px")
        plan = plan.replace(**{key: getattr(earlier, key) for key in kept})
    else:
        plan = shared_plan(plan, prints, target, job.overrides)
    plan = job.checkpoint.plan or job.overrides.apply(plan, skipping=("inference.roi", "self_training"))
    return plan.replace(preprocessing=plan.preprocessing.replace(windows=windows))


def _from_expert(job: Job, admission: Admission, hierarchy: HierarchyBuilder) -> TrainingData:
    """With no labels at all, the plan and the heads are those of the expert that training starts from."""
    assert job.start
    check_kind(job.start.plan.preprocessing.is_2d, admission.prints, f"'{job.start.name}'")
    expert = renamed_for_family(job.start, admission.placement.relatives)
    plan = expert.plan.replace(
        batch=batch_for(job.recipe, job.budget, job.cache.compute),
        augmentation=expert.plan.augmentation.replace(synthetic_lesions=()),
        minutes=job.budget.minutes,
        steps=job.budget.steps,
    )
    if not job.overrides.get("augmentation.mirror", True):
        plan = plan.replace(inference=plan.inference.replace(flips=((),)))
    names = {head.name for head in expert.heads}
    nesting = {inner: outer for inner, outer in expert.parents.items() if {inner, outer} <= names}
    return TrainingData(plan, expert.heads, hierarchy.parents((), nesting))


def _finished(derived: Plan, data: TrainingData, job: Job, admission: Admission) -> Plan:
    """Apply all overrides, and refuse those that the data or the starting weights do not allow."""
    plan, names, initial = job.overrides.apply(derived), [head.name for head in data.heads], admission.initial
    if unknown := plan.named_structures - set(names):
        raise GraftsegError(f"--set: there is no structure '{min(unknown)}'. Choose from: {', '.join(names)}.")
    if unknown := set(plan.augmentation.synthetic_lesions) - {names[lesion.structure] for lesion in data.lesions}:
        raise GraftsegError(f"--set synthetic_lesions: '{min(unknown)}' is not a lesion that stands out in an organ.")
    if plan.preprocessing.channels != derived.preprocessing.channels:
        raise GraftsegError(f"--set windows: give one for each of the {derived.preprocessing.channels} channel(s).")

    def fixed_part(each: Plan) -> object:
        return each.decoder_layers, each.preprocessing if job.recipe.gate else len(each.preprocessing.context_mm)

    if initial and fixed_part(plan) != fixed_part(initial.plan):
        raise GraftsegError(
            f"The new expert starts from the weights of '{initial.name}', so --set cannot change decoder_layers, the "
            "number of context slices or, under a gate, the preprocessing."
        )
    return plan


def _announce(plan: Plan, job: Job, admission: Admission) -> None:
    job.progress.say(*admission.placement.notes, f"Plan: {plan.describe()}; {job.cache.compute}.")


def _with_more_cleanup(heads: Sequence[Structure], parents: Mapping[str, str]) -> list[Structure]:
    """False positives are far likelier after `adapt`, so organs that are nearly always connected are cleaned up too.

    Organs that hold or overlap others are not, since the clean-up could remove those along with them.
    """

    def is_connected(head: Structure) -> bool:
        is_alone = not head.overlaps and head.name not in parents.values()
        return bool(is_alone and head.prior and head.prior.is_organ and head.prior.is_single)

    return [head.replace(single_component=head.single_component or is_connected(head)) for head in heads]
