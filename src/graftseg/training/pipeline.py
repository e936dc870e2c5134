"""The one training pipeline. `learn` and `adapt` share its stages, and differ in their cases and their `Method`."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from safetensors.torch import save
from torch import Tensor

from graftseg.config.overrides import flattened
from graftseg.config.plan import Plan
from graftseg.config.recipe_files import without_paths
from graftseg.networks import text
from graftseg.networks.cache import ModelCache
from graftseg.networks.contract import NetworkSpec
from graftseg.routing.comparison import margin_for
from graftseg.runtime.progress import Progress
from graftseg.store.records import Acceptance, Expert, File
from graftseg.store.writing import Writer
from graftseg.training.adaptation.method import DomainAdaptation
from graftseg.training.admission import Admission, admit
from graftseg.training.fitting import Fitted, TrainingConfig
from graftseg.training.job import Job, Request, open_job
from graftseg.training.method import Validated
from graftseg.training.supervised import SupervisedLearning
from graftseg.training.training_data import TrainingData, plan_and_prepare


def train_expert(request: Request, cache: ModelCache, writer: Writer, progress: Progress) -> Expert:
    """Read, fingerprint, plan, fit, validate, calibrate and commit. Nothing is stored unless all of it succeeds."""
    job = open_job(request, cache, writer, progress)  # find the cases
    with job.checkpoint.kept_if_interrupted(), ExitStack() as stack:
        admission = admit(job)  # fingerprint a few of them, and choose the family
        data = plan_and_prepare(job, admission, stack)  # make the plan, and cache all cases
        config = _configure(job, admission, data)
        method = (DomainAdaptation if data.unlabelled else SupervisedLearning)(job, config, data, admission.hierarchy)
        fitted = method.fit()
        validated = method.validate(fitted)
        for note in admission.hierarchy.notes(validated.parents):
            progress.say(note)
        acceptance = _calibrate(job, admission, data.plan)
        expert = _record(job, admission, data, fitted, validated, acceptance)
        progress.stop_if_cancelled()
        writer.commit(expert)
    return expert


def dry_run(request: Request, cache: ModelCache, writer: Writer, progress: Progress) -> dict[str, Any]:
    """Run the pipeline as far as the plan. Return every key of the plan and the recipe, with its value."""
    job = open_job(request, cache, writer, progress)
    with ExitStack() as stack:
        plan = plan_and_prepare(job, admit(job), stack).plan
    return {
        key: value
        for each in (plan, job.recipe)
        for key, value in flattened(each.model_dump(mode="json", by_alias=False))
    }


def _configure(job: Job, admission: Admission, data: TrainingData) -> TrainingConfig:
    """Specify the network, and load the weights that it starts from."""
    cache, initial, names = job.cache, admission.initial, [head.name for head in data.heads]
    weights, vector = cache.tensors(initial.weights) if initial else {}, None
    if job.recipe.gate:  # a replacement keeps the text that its weights were trained with
        sentence = text.describe(admission.placement.names)
        vector = weights["gate.text"] if job.start else text.embed(sentence, job.recipe.gate.encoder)
    pretrained, stack = cache.pretrained(admission.backbone), cache.stack(admission.stacks_on)
    spec = NetworkSpec(job.recipe, data.plan, pretrained, stack, len(names), vector)
    budget = job.checkpoint.resume(names, job.budget, job.request.budget)
    return TrainingConfig(
        spec, data.heads, data.parents, initial, weights, job.request.seed, budget, job.checkpoint, cache.compute
    )


def _calibrate(job: Job, admission: Admission, plan: Plan) -> Acceptance:
    """Calibrate the router for the new expert, so that it accepts its own scans and takes none from another family."""
    supports = admission.calibration.supports()
    margin = margin_for(supports, plan.preprocessing, admission.placement.family, job.cache)
    return Acceptance(**dict(supports.limits), supports=_stage(job, "-supports", supports.tensors), margin=margin)


def _record(
    job: Job, admission: Admission, data: TrainingData, fitted: Fitted, validated: Validated, acceptance: Acceptance
) -> Expert:
    """Stage the new expert's tensors, and return its record."""
    return Expert(
        name=job.name,
        family=admission.placement.family,
        stacks_on=admission.stacks_on,
        replaces=admission.replaces.name if admission.replaces else None,
        succeeds=admission.placement.succeeds,
        structures=tuple(head for head in data.heads if not head.is_auxiliary),
        auxiliaries=tuple(head for head in data.heads if head.is_auxiliary),
        parents=validated.parents,
        hosts=admission.hierarchy.hosts(),
        recipe=without_paths(job.recipe),
        plan=data.plan,
        backbone=admission.backbone,
        weights=_stage(job, "", fitted.weights),
        prototypes=_stage(job, "-prototypes", {"prototypes": validated.prototypes}),
        acceptance=acceptance,
        training=validated.training,
        adaptation=validated.adaptation,
        doubtful=validated.doubtful,
        licence=job.start.licence if job.start else None,
    )


def _stage(job: Job, suffix: str, tensors: Mapping[str, Tensor]) -> File:
    content = save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})
    return job.writer.stage("experts", job.name + suffix, ".safetensors", content)
