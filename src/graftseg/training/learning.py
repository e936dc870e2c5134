"""`learn`, from top to bottom: look at the data, plan, prepare, train, validate, store."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
from safetensors.torch import save

from graftseg.errors import GraftsegError
from graftseg.inference.library import Library
from graftseg.networks.segmenter import Segmenter
from graftseg.networks.vit import VisionTransformer
from graftseg.progress import Progress
from graftseg.recipes import Recipe, load_recipe
from graftseg.store.records import Expert, Training
from graftseg.store.writing import Writer
from graftseg.training.budget import Budget
from graftseg.training.cache import SliceCache
from graftseg.training.calibration import Calibration
from graftseg.training.fitting import Blueprint, MakeObjective, fit
from graftseg.training.foundation import foundations, gate_text, without_paths
from graftseg.training.guiding import Guides
from graftseg.training.heads import describe_heads
from graftseg.training.kinship import Kinship
from graftseg.training.objectives.supervised import Supervised
from graftseg.training.placement import check_name, place, stack_for
from graftseg.training.planning import make_plan, with_anatomy, with_length
from graftseg.training.planting import find_lesions
from graftseg.training.preparation import first_look, prepare
from graftseg.training.reading import Reader
from graftseg.training.validation import Validation


@dataclass(frozen=True)
class Lesson:
    """What was asked for. `labels` names structures by their value in the masks."""

    data: Path
    name: str
    budget: Budget
    recipe: str | Path | None
    extends: str | None
    replaces: str | None
    labels: Mapping[int, str]
    seed: int
    objective: MakeObjective = Supervised


def learn(lesson: Lesson, library: Library, writer: Writer, progress: Progress) -> Expert:
    model, compute, name = library.model, library.compute, lesson.name
    check_name(model, name)
    extends, replaces = (None if given is None else model.expert(given) for given in (lesson.extends, lesson.replaces))
    recipe = _recipe(lesson, replaces)
    reader = Reader.open(lesson.data, lesson.labels, compute.threads)
    dataset = reader.dataset
    budget = with_length(lesson.budget, len(dataset.structures), len(reader.cases), compute)

    prints, verdicts = first_look(reader, library, extends or replaces, lesson.budget)
    placement = place(model, name, dataset.structures, verdicts, extends, replaces)
    backbone, encoder = foundations(recipe, replaces, library, writer)
    stored = without_paths(recipe)
    stacks_on = replaces.stacks_on if replaces else stack_for(model, stored, backbone.record, placement.family)
    # Under a gate, an expert goes on from the one before, with which it has to share its view.
    start = replaces or (model.expert(stacks_on[-1]) if recipe.gate and stacks_on else None)
    cases, looked = len(reader.training_cases), list(prints.values())
    plan = make_plan(
        looked, placement.names, dataset.channel_names, cases, budget, compute, recipe, start.plan if start else None
    )
    progress.say("\n".join((*placement.notes, f"Plan: {plan.describe()}; {compute}.")))
    vector = gate_text(recipe, placement.names, replaces, library)

    calibration = Calibration(VisionTransformer(encoder.pretrained).to(compute.device), recipe.router)
    kinship = Kinship(placement, library, budget)
    kinship.look(reader, prints)
    guides = Guides(placement, kinship.parents(looked, {}), verdicts, library, budget)
    names = [*placement.names, *(guide.name for guide in guides.structures)]
    with SliceCache(plan.view, np.random.default_rng(lesson.seed)) as cache:
        prepared = prepare(reader, cache, calibration, kinship, guides, lesson.budget, progress)
        if budget != lesson.budget:  # a length that the plan picked is all for training
            budget = replace(budget, minutes=(plan.minutes or 0) + budget.elapsed_s / 60)
        parents = kinship.parents(prepared.measured, guides.parents)
        lesions = find_lesions(prepared.training, prepared.measured, names, parents)
        plan = with_anatomy(plan, looked, prepared.measured, names, parents, lesions, recipe)
        planted = [f"'{each}' is practised on synthetic lesions too." for each in plan.augmentation.planted]
        for note in (*kinship.notes(parents), *planted):
            progress.say(note)
        design = library.design(backbone.pretrained, stacks_on, recipe, plan, len(names), vector)
        blueprint = Blueprint(recipe, plan, design, names, parents, lesions, start, lesson.objective)
        validation = Validation(dataset, prepared.held_out, plan.view, budget)
        with progress.task(f"Learning {name}") as update:
            fitted = fit(blueprint, prepared, validation, library, lesson.seed, update)

    heads = describe_heads(dataset.structures, placement, guides.structures, prepared.measured, parents)
    network = Segmenter(design).frozen(fitted.weights, compute)
    scored, dice = validation.run(network, heads, parents, compute, fitted.seconds_per_px)
    supports = writer.stage("experts", f"{name}-supports", ".safetensors", save({"supports": calibration.supports}))
    expert = Expert(
        name=name,
        family=placement.family,
        stacks_on=stacks_on,
        replaces=replaces.name if replaces else None,
        structures=tuple(head for head in heads if not head.is_guide),
        guides=tuple(head for head in heads if head.is_guide),
        parents=parents,
        hosts=kinship.hosts(),
        recipe=stored,
        plan=plan,
        backbone=backbone.record,
        weights=writer.stage("experts", name, ".safetensors", save(fitted.weights)),
        acceptance=calibration.acceptance(encoder.record, supports),
        training=Training(
            release=version("graftseg"),
            compute=str(compute),
            seed=lesson.seed,
            steps=fitted.curve[-1].step,
            seconds=round(budget.elapsed_s, 1),
            parameters=fitted.parameters,
            cases=len(prepared.training),
            held_out_cases=len(prepared.held_out),
            scored_cases=scored,
            validation_dice=dice,
            curve=fitted.curve,
        ),
    )
    writer.commit(expert)
    return expert


def _recipe(lesson: Lesson, replaces: Expert | None) -> Recipe:
    if replaces is None:
        return load_recipe(lesson.recipe or "default")
    if lesson.extends:
        raise GraftsegError("Give --extends or --replaces, not both.")
    if lesson.recipe is None:
        return replaces.recipe
    recipe = without_paths(load_recipe(lesson.recipe))
    for part in ("backbone", "updates", "decoder", "router", "gate"):
        if getattr(recipe, part) != getattr(replaces.recipe, part):
            raise GraftsegError(
                f"--replaces starts from the weights of '{replaces.name}', so the recipe cannot change [{part}]."
            )
    return recipe
