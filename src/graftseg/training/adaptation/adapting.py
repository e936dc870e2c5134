"""`adapt`, from top to bottom: look at the target, place and plan, prepare, train, judge, store."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from graftseg.config.budget import Budget
from graftseg.config.recipe import Recipe
from graftseg.networks.backbones.staging import recipe_for
from graftseg.networks.cache import Library
from graftseg.planning.adaptation import target_view
from graftseg.planning.rules import with_length
from graftseg.routing.placement import latest_in_line, name_for, place
from graftseg.runtime.errors import GraftsegError
from graftseg.runtime.progress import Progress
from graftseg.store.records import Expert
from graftseg.store.writing import Writer
from graftseg.training.adaptation.channel_mapping import best_start
from graftseg.training.adaptation.methods import objective_for
from graftseg.training.adaptation.origins import LabelledScans, Setting, StoredExpert
from graftseg.training.adaptation.quality import Judge
from graftseg.training.adaptation.relatives import compare_with_family, handing_over
from graftseg.training.adaptation.target import Target
from graftseg.training.adaptation.verdict import conclude
from graftseg.training.checkpoint import Checkpoint, stamp
from graftseg.training.fitting import Blueprint, fit
from graftseg.training.hierarchy import Kinship
from graftseg.training.pseudo_labels.predictions import Proposer
from graftseg.training.reading import Reader
from graftseg.training.staging import Newcomer
from graftseg.transforms.domain_sampling import StyledSampler, domains
from graftseg.transforms.slice_cache import SliceCache

Origin = LabelledScans | StoredExpert


@dataclass(frozen=True)
class Request:
    """What was asked for. One of `source` and `expert` is given. `labels` names the source's structures."""

    source: Path | None
    expert: str | None
    target: Path
    name: str | None
    budget: Budget
    recipe: Path | None
    replaces: str | None
    labels: Mapping[int, str]
    seed: int


def adapt(request: Request, library: Library, writer: Writer, progress: Progress) -> Expert:
    model = library.model
    name = name_for(model, request.name, request.replaces)
    expert = None if request.expert is None else model.expert(request.expert)
    replaces = None if request.replaces is None else latest_in_line(model, request.replaces)
    recipe = recipe_for(request.recipe, expert or replaces)
    assert recipe.adaptation
    if recipe.gate or recipe.draws_slabs:
        raise GraftsegError(f"The recipe '{recipe.name}' has a gate or a Swin backbone, and `adapt` takes neither.")
    if recipe.adaptation.cycle and expert:
        raise GraftsegError(f"The recipe '{recipe.name}' translates the source's scans, so it needs --source.")
    origin: Origin
    if expert:
        origin = StoredExpert(expert)
    else:
        assert request.source
        reader = Reader.open(request.source, request.labels, library.compute.threads)
        origin = LabelledScans(reader.with_labelled_structures(request.budget, progress), replaces)
    target = Target.open(request.target, [s.name for s in origin.structures if s.name], library)
    images = stamp(source for case in target.cases for source in case.images)
    job = request.budget, request.replaces, request.seed, recipe, origin.identity, images
    checkpoint = Checkpoint(name, job, library, progress)
    with checkpoint.kept_if_interrupted():
        adapted = _adapted(request, name, recipe, origin, replaces, target, checkpoint, writer, progress)
        writer.commit(adapted)
    return adapted


def _adapted(
    request: Request,
    name: str,
    recipe: Recipe,
    origin: Origin,
    replaces: Expert | None,
    target: Target,
    checkpoint: Checkpoint,
    writer: Writer,
    progress: Progress,
) -> Expert:
    library, start, settings = target.library, origin.start, recipe.adaptation
    compute = library.compute
    assert settings
    budget = with_length(request.budget, 3 * len(origin.structures), len(target.cases), compute)
    newcomer = Newcomer.of(name, start, recipe, len(target.cases), library, writer)
    glimpses = target.first_look(request.budget, newcomer.calibration)
    verdicts = [each.verdict for each in glimpses]
    replaces = handing_over(start, replaces, glimpses)
    placement = place(
        library, name, origin.structures, verdicts, newcomer.calibration, None, replaces, bool(request.replaces)
    )
    stacks_on = newcomer.stacks_on(placement.family)
    kinship = Kinship(placement, library, budget)
    setting = Setting(recipe, placement, kinship, glimpses, budget, request.budget, request.seed, library, progress)
    progress.say(*placement.notes)

    with origin.opened(setting, checkpoint.plan) as known:
        heads, names = known.cleaned_heads, [head.name for head in known.heads]
        view = target_view(known.plan.view, glimpses, heads, start.plan.view if start and known.scans else None)
        plan = checkpoint.plan or known.plan.model_copy(update={"view": view})
        progress.say(f"Plan: {plan.describe()}; {compute}.")
        with SliceCache(plan.view, np.random.default_rng(request.seed)) as cache:
            entries = target.prepare(cache, len(heads), newcomer.calibration, request.budget, progress)
            budget = checkpoint.resume(names, budget, request.budget)
            design = library.design(newcomer.backbone.pretrained, stacks_on, recipe, plan, len(heads), None)
            blueprint = Blueprint(recipe, plan, design, names, known.parents, request.seed, compute)
            proposer, rng = Proposer(plan.view, heads, known.parents, compute), np.random.default_rng([request.seed, 1])
            judge = Judge(cache, entries, proposer)
            # Restyling takes away a lesion's contrast, and without a source nothing else shows it.
            finds_lesions = not known.scans and start and start.plan.augmentation.planted
            source, goal = domains(known.scans, (cache, entries), 0 if finds_lesions else settings.style)
            weights = start and library.tensors(start.weights)
            prototypes = library.tensors(start.prototypes)["prototypes"] if start and start.prototypes else None
            if start and weights and not (source or checkpoint.saved):
                plain = StyledSampler(goal.less_styled(0), blueprint, rng)
                network = best_start(start, weights, prototypes, blueprint, plain, judge, budget)
            else:
                network = blueprint.trainable(*(() if checkpoint.saved else (start, weights)))
            objective = objective_for(network, settings, source, goal, prototypes, proposer, blueprint, budget, rng)
            reserve_s = judge.reserve_s(network, budget) * (2 if kinship.wants_more else 1)
            with progress.task(f"Adapting {name}") as update:
                fitted = fit(blueprint, objective, rng, budget, lambda: reserve_s, checkpoint, update)
            network = blueprint.frozen(fitted.weights)
            judgement = judge.judge(
                network, judge.in_time(budget, reserve_s / 2 * kinship.wants_more), objective.memory.entries
            )

    adaptation = conclude(judgement, heads, settings, start, bool(source), len(entries))
    compare_with_family(target, network, proposer, kinship, budget)
    parents = kinship.parents((), known.parents)
    for note in kinship.notes(parents):
        progress.say(note)
    training, replaced = (
        fitted.record(sum(not entry.is_synthetic for entry in source.entries) if source else 0),
        replaces if placement.relatives else start,
    )
    expert = newcomer.record(
        placement, fitted, training, heads, parents, kinship.hosts(), judgement.prototypes, replaced
    )
    return expert.revised(adaptation=adaptation)
