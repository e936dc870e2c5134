"""`learn`, from top to bottom: look at the data, plan, prepare, train, validate, store."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
from safetensors.torch import save

from graftseg.errors import GraftsegError
from graftseg.inference.library import Library
from graftseg.networks.vit import VisionTransformer
from graftseg.progress import Progress
from graftseg.recipes import Recipe, load_recipe
from graftseg.store.records import Expert, Structure, Training
from graftseg.store.writing import Writer
from graftseg.training.anatomy import is_single_piece
from graftseg.training.budget import Budget
from graftseg.training.cache import SliceCache
from graftseg.training.calibration import Calibration
from graftseg.training.fitting import Blueprint, fit
from graftseg.training.foundation import foundations, without_paths
from graftseg.training.kinship import Kinship
from graftseg.training.placement import check_name, place, stack_for
from graftseg.training.planning import make_plan, with_length
from graftseg.training.preparation import first_look, prepare
from graftseg.training.reading import Reader
from graftseg.training.validation import Validation


@dataclass(frozen=True)
class Lesson:
    """What the user asked for. `labels` names structures by their value in the masks."""

    data: Path
    name: str
    budget: Budget
    recipe: str | Path | None
    extends: str | None
    replaces: str | None
    labels: Mapping[int, str]
    seed: int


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
    view = replaces.plan.view if replaces else None
    cases, batch = len(reader.training_cases), recipe.schedule.batch
    plan = make_plan(prints, placement.names, dataset.channel_names, cases, budget, compute, batch, view)
    progress.say("\n".join((*placement.notes, f"Plan: {plan.describe()}; {compute}.")))

    backbone, encoder = foundations(recipe, replaces, library, writer)
    stacks_on = replaces.stacks_on if replaces else stack_for(model, recipe, backbone.record, placement.family)
    calibration = Calibration(VisionTransformer(encoder.pretrained).to(compute.device), recipe.router)
    kinship = Kinship(placement, library)
    with SliceCache(plan.view, np.random.default_rng(lesson.seed)) as cache:
        prepared = prepare(reader, cache, calibration, kinship, lesson.budget, progress)
        if budget != lesson.budget:  # a length that the plan picked is all for training
            budget = replace(budget, minutes=(plan.minutes or 0) + budget.elapsed_s / 60)
        parents = kinship.parents(prepared.shapes)
        for note in kinship.notes():
            progress.say(note)
        blueprint = Blueprint(recipe, plan, backbone.pretrained, stacks_on, placement.names, parents, replaces)
        validation = Validation(dataset, prepared.held_out, plan.view, budget)
        with progress.task(f"Learning {name}") as update:
            fitted = fit(blueprint, prepared, validation, library, lesson.seed, update)

    by_structure = zip(*prepared.shapes, strict=True)
    structures = tuple(
        Structure(
            name=called,
            value=value,
            data_value=own.value,
            data_colour=own.colour if len(placement.names) > 1 else None,
            single_piece=is_single_piece(shapes),
        )
        for called, value, own, shapes in zip(
            placement.names, placement.values, dataset.structures, by_structure, strict=True
        )
    )
    network = blueprint.build(library)
    network.freeze(fitted.weights)
    network.place(compute.device, compute.dtype)
    scored, dice = validation.run(network, structures, parents, compute, fitted.seconds_per_px)
    supports = writer.stage("experts", f"{name}-supports", ".safetensors", save({"supports": calibration.supports}))
    expert = Expert(
        name=name,
        family=placement.family,
        stacks_on=stacks_on,
        replaces=replaces.name if replaces else None,
        structures=structures,
        parents=parents,
        recipe=without_paths(recipe),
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
    for part in ("backbone", "updates", "decoder", "router"):
        if getattr(recipe, part) != getattr(replaces.recipe, part):
            raise GraftsegError(
                f"--replaces starts from the weights of '{replaces.name}', so the recipe cannot change [{part}]."
            )
    return recipe
