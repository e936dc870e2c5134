"""`learn`, from top to bottom: look at the data, plan, prepare, train, validate, store."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from graftseg.config.budget import Budget
from graftseg.config.recipe import Recipe
from graftseg.datasets import Case
from graftseg.networks.backbones.staging import gate_text, recipe_for
from graftseg.networks.cache import Library
from graftseg.planning.lesions import find_lesions
from graftseg.planning.rules import make_plan, with_anatomy, with_length
from graftseg.routing.placement import latest_in_line, name_for, place
from graftseg.routing.router import Match, match_all
from graftseg.runtime.errors import GraftsegError
from graftseg.runtime.progress import Progress
from graftseg.scans import Scan
from graftseg.store.records import Expert
from graftseg.store.writing import Writer
from graftseg.training.assignment import Assignment
from graftseg.training.auxiliary_labels import Guides
from graftseg.training.checkpoint import Checkpoint
from graftseg.training.fitting import Blueprint
from graftseg.training.heads import describe_heads
from graftseg.training.hierarchy import Kinship
from graftseg.training.label_check import STEPS_TO_TELL, LabelCheck
from graftseg.training.objectives.supervised import Supervised
from graftseg.training.preparation import first_look, prepare
from graftseg.training.reading import Reader
from graftseg.training.staging import Newcomer
from graftseg.training.validation import Validation
from graftseg.transforms.label_codes import Coded
from graftseg.transforms.preprocessing import misfit
from graftseg.transforms.slice_cache import SliceCache


@dataclass(frozen=True)
class Lesson:
    """What was asked for. `labels` names structures by their value in the masks.

    With `force`, an expert that learned nothing is stored all the same.
    """

    data: Path
    name: str | None
    budget: Budget
    recipe: Path | None
    extends: str | None
    replaces: str | None
    labels: Mapping[int, str]
    seed: int
    force: bool = False
    objective: Callable[..., Supervised] = Supervised


def learn(lesson: Lesson, library: Library, writer: Writer, progress: Progress) -> Expert:
    name = name_for(library.model, lesson.name, lesson.replaces)
    if lesson.extends and lesson.replaces:
        raise GraftsegError("Give --extends or --replaces, not both.")
    replaces = None if lesson.replaces is None else latest_in_line(library.model, lesson.replaces)
    recipe = recipe_for(lesson.recipe, replaces)
    if recipe.adaptation and recipe.adaptation.cycle:
        raise GraftsegError(f"The recipe '{recipe.name}' is for `adapt`. Leave --recipe out, or choose another.")
    recipe = recipe.model_copy(update={"adaptation": None})
    reader = Reader.open(lesson.data, lesson.labels, library.compute.threads)
    reader = reader.with_labelled_structures(lesson.budget, progress)
    job = lesson.budget, lesson.extends, lesson.replaces, lesson.seed, recipe, reader.identity
    checkpoint = Checkpoint(name, job, library, progress)
    with checkpoint.kept_if_interrupted():
        expert = _learned(lesson, name, replaces, recipe, reader, checkpoint, library, writer, progress)
        writer.commit(expert)
    return expert


def _learned(
    lesson: Lesson,
    name: str,
    replaces: Expert | None,
    recipe: Recipe,
    reader: Reader,
    checkpoint: Checkpoint,
    library: Library,
    writer: Writer,
    progress: Progress,
) -> Expert:
    model, compute, dataset = library.model, library.compute, reader.dataset
    extends = None if lesson.extends is None else model.expert(lesson.extends)
    newcomer = Newcomer.of(name, replaces, recipe, len(reader.cases), library, writer)
    budget = with_length(lesson.budget, len(dataset.structures), len(reader.cases), compute)
    verdicts: list[list[Match]] = []

    def judge(case: Case, scan: Scan) -> None:
        if (relative := extends or replaces) and (reason := misfit(scan, relative.plan.view)):
            raise GraftsegError(f"{case.images[0]}: cannot join the family of '{relative.name}', since {reason}.")
        verdicts.append(match_all(scan, library))
        newcomer.calibration.add(case, scan, case.patient)

    prints = first_look(reader, lesson.budget, judge)
    placement = place(library, name, dataset.structures, verdicts, newcomer.calibration, extends, replaces)
    if replaces:
        reader.check_numbering(placement.names, replaces, library)
    stacks_on = newcomer.stacks_on(placement.family)
    # Under a gate, an expert goes on from the one before, with which it has to share its view.
    start = replaces or (model.expert(stacks_on[-1]) if recipe.gate and stacks_on else None)
    cases, looked, earlier = len(reader.training_cases), list(prints.values()), start.plan if start else None
    plan = checkpoint.plan or make_plan(
        looked, placement.names, dataset.channel_names, cases, budget, compute, recipe, earlier, fills_card=True
    )
    progress.say(*placement.notes, f"Plan: {plan.describe()}; {compute}.")
    vector = gate_text(recipe, placement.names, replaces, library)

    kinship = Kinship(placement, library, budget)
    kinship.look(reader, prints)
    guides = Guides(placement, kinship.parents(looked, {}), verdicts, library, budget)
    names = [*placement.names, *(guide.name for guide in guides.structures)]

    def study(case: Case, scan: Scan, coded: Coded) -> Coded:
        if reader.teaches(case):
            newcomer.calibration.add(case, scan, case.patient)
            kinship.add(case, scan, coded)
        return guides.add(scan, coded, is_wanted=reader.teaches(case))

    with SliceCache(plan.view, np.random.default_rng(lesson.seed), compute.team.neighbours) as cache:
        prepared = prepare(reader, cache, lesson.budget, progress, study, newcomer.calibration.add_part)
        budget = checkpoint.resume(names, budget, lesson.budget)
        parents = kinship.parents(prepared.measured, guides.parents)
        lesions = find_lesions(prepared.training, prepared.measured, names, parents)
        plan = with_anatomy(plan, looked, prepared.measured, names, parents, lesions, recipe)
        planted = [f"'{each}' is practised on synthetic lesions too." for each in plan.augmentation.planted]
        for note in (*kinship.notes(parents), *planted):
            progress.say(note)
        design = library.design(newcomer.backbone.pretrained, stacks_on, recipe, plan, len(names), vector)
        blueprint = Blueprint(recipe, plan, design, names, parents, lesson.seed, compute)
        weights = library.tensors(start.weights) if start else None
        heads = describe_heads(dataset.structures, placement, guides.structures, prepared, parents)
        labels = LabelCheck.of(cache, [*prepared.training, *prepared.spare])
        # Where the labels are in doubt, the held-out score decides, and must not be taken too soon.
        entries, least_steps = [*prepared.training, *prepared.synthetic], 0 if labels.follow_images else STEPS_TO_TELL
        assignment = Assignment(
            blueprint,
            entries,
            prepared.spare,
            least_steps,
            lesions,
            start,
            weights,
            lesson.objective,
            budget,
            checkpoint,
        )
        validation = Validation(dataset, prepared.held_out, heads, blueprint, budget)
        with progress.task(f"Learning {name}") as update:
            fitted, objective = compute.team.send(assignment).train(cache, validation, update)

    training = fitted.record(len(prepared.training), len(prepared.held_out))
    if training.scored_step:
        training = training.model_copy(update={"cases": len(prepared.training) + len(prepared.spare)})
    doubtful = labels.doubtful(placement.names, training, lesson.force)
    prototypes = objective.memory.entries
    expert = newcomer.record(placement, fitted, training, heads, parents, kinship.hosts(), prototypes, replaces)
    return expert.revised(doubtful=doubtful)
