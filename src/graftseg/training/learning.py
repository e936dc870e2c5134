"""`learn`, from top to bottom: look at the data, plan, prepare, train, validate, store."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor

from graftseg.errors import GraftsegError
from graftseg.inference.library import Library
from graftseg.inference.nesting import within
from graftseg.inference.segmenting import segment
from graftseg.networks import lowrank
from graftseg.networks.segmenter import Segmenter
from graftseg.networks.vit import VisionTransformer
from graftseg.progress import Progress
from graftseg.recipes import Recipe, load_recipe
from graftseg.store.records import Expert, Structure, Training
from graftseg.store.writing import Writer
from graftseg.training import augmentation
from graftseg.training.anatomy import is_single_piece
from graftseg.training.budget import Budget
from graftseg.training.cache import SliceCache
from graftseg.training.calibration import Calibration
from graftseg.training.foundation import foundations, without_paths
from graftseg.training.kinship import Kinship
from graftseg.training.loop import train
from graftseg.training.objectives.supervised import Supervised
from graftseg.training.placement import check_name, place, stack_for
from graftseg.training.planning import fitted, make_plan
from graftseg.training.preparation import first_look, prepare
from graftseg.training.reading import Reader
from graftseg.training.sampling import Sampler
from graftseg.training.validation import Validation

_LEAST_TRAINING_SHARE = 0.1
_VALIDATION_CROPS = 32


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
    model, compute = library.model, library.compute
    check_name(model, lesson.name)
    extends, replaces = (model.expert(name) if name else None for name in (lesson.extends, lesson.replaces))
    recipe = _recipe(lesson, replaces)
    reader = Reader.open(lesson.data, lesson.labels, compute.threads)
    dataset = reader.dataset
    budget = fitted(lesson.budget, len(dataset.structures), compute)

    prints, verdicts = first_look(reader, library, extends or replaces, budget)
    placement = place(model, lesson.name, dataset.structures, verdicts, extends, replaces)
    names, view = placement.names, replaces.plan.view if replaces else None
    plan = make_plan(prints, names, dataset.channel_names, budget, compute, recipe.schedule.batch, view)
    progress.say("\n".join((*placement.notes, f"Plan: {plan.describe()}; {compute}.")))

    backbone, encoder = foundations(recipe, replaces, library, writer)
    stacks_on = (
        replaces.stacks_on if replaces else stack_for(model, recipe, backbone.record, placement.family)
    )

    def build() -> Segmenter:
        return Segmenter(
            backbone.pretrained, library.stack(stacks_on), recipe.decoder, plan.view.planes, len(names)
        )

    rng = np.random.default_rng(lesson.seed)
    calibration = Calibration(VisionTransformer(encoder.pretrained).to(compute.device), recipe.router)
    kinship = Kinship(placement, library)
    with SliceCache(plan.view, rng) as cache, torch.random.fork_rng(devices=[]):
        prepared = prepare(reader, cache, calibration, kinship, budget, progress)
        parents = kinship.parents(prepared.shapes)
        covers = np.array([within(name, names, parents) for name in names]).T
        structures = tuple(
            Structure(name=name, value=value, data_value=own.value, single_piece=is_single_piece(shapes))
            for name, value, own, shapes in zip(
                names, placement.values, dataset.structures, zip(*prepared.shapes, strict=True), strict=True
            )
        )

        torch.default_generator.manual_seed(lesson.seed)
        network = build()
        lowrank.attach(network, recipe.updates.rank)
        if replaces:
            earlier = [structure.name for structure in replaces.structures]
            network.continue_from(library.tensors(replaces.weights), earlier, names)
        network.place(compute.device, compute.dtype)
        plain = plan.model_copy(update={"augmentation": augmentation.NONE})
        held_out = Sampler(cache, list(prepared.held_out.values()), covers, plain, rng)
        crops = [
            held_out.batch() for _ in range(math.ceil(_VALIDATION_CROPS / plan.batch)) if prepared.held_out
        ]
        sampler = Sampler(cache, prepared.training, covers, plan, rng)
        objective = Supervised(network, sampler.batch, crops, recipe.objective, compute)
        validation = Validation(prepared.held_out, plan.view, budget)
        _require_time(budget)
        with progress.task(f"Learning {lesson.name}") as update:
            curve = train(
                network,
                objective,
                recipe.schedule,
                budget,
                lambda: validation.reserve_s(objective.seconds_per_px),
                update,
            )
        weights = _finite(network.own_weights())
        finished = build()

    finished.freeze(weights)
    finished.place(compute.device, compute.dtype)
    scored, dice = validation.run(
        dataset,
        names,
        parents,
        lambda scan: segment(scan, finished, plan.view, structures, parents, compute),
        objective.seconds_per_px,
    )
    supports = writer.stage(
        "experts", f"{lesson.name}-supports", ".safetensors", save({"supports": calibration.supports})
    )
    expert = Expert(
        name=lesson.name,
        family=placement.family,
        stacks_on=stacks_on,
        replaces=replaces.name if replaces else None,
        structures=structures,
        parents=parents,
        recipe=without_paths(recipe),
        plan=plan,
        backbone=backbone.record,
        weights=writer.stage("experts", lesson.name, ".safetensors", save(weights)),
        acceptance=calibration.acceptance(encoder.record, supports),
        training=Training(
            release=version("graftseg"),
            compute=str(compute),
            seed=lesson.seed,
            steps=curve[-1].step,
            seconds=round(budget.elapsed_s, 1),
            parameters=sum(weight.numel() for weight in network.parameters() if weight.requires_grad),
            cases=len(prepared.training),
            held_out_cases=len(prepared.held_out),
            scored_cases=scored,
            validation_dice=dice,
            curve=tuple(curve),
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


def _require_time(budget: Budget) -> None:
    if budget.minutes and budget.left_s < budget.share_s(_LEAST_TRAINING_SHARE):
        raise GraftsegError(
            f"Starting up and reading the data took {budget.elapsed_s:.0f} s, which leaves no time to train. "
            "Give more --minutes."
        )


def _finite(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise GraftsegError(
            "Training diverged at its last step, and nothing was stored. Lower the recipe's rates."
        )
    return weights
