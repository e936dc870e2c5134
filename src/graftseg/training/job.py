"""A training request, and the job that it becomes once it is checked against the model and its cases are found."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from graftseg import datasets
from graftseg.config.budget import Budget
from graftseg.config.overrides import Overrides
from graftseg.config.recipe import Recipe
from graftseg.config.recipe_files import recipe_for
from graftseg.datasets import find_unlabelled
from graftseg.networks.cache import ModelCache
from graftseg.networks.decoders import input_shape
from graftseg.planning.context import PlanningContext
from graftseg.routing.placement import latest_in_line, name_for
from graftseg.runtime.errors import GraftsegError
from graftseg.runtime.progress import Progress
from graftseg.store.records import Expert
from graftseg.store.writing import Writer
from graftseg.training.cases import Cases, LabelledCases, shuffled
from graftseg.training.checkpoint import Checkpoint
from graftseg.training.objectives.supervised import SupervisedObjective


@dataclass(frozen=True, kw_only=True)
class Request:
    """The options of `Model.learn` and `Model.adapt`. `learn` has only `labelled` cases.

    `adapt` has `unlabelled` ones, and either `labelled` ones of another kind or the expert `from_expert`. A benchmark
    may bring cases that it has opened itself, and another `objective`.
    """

    budget: Budget
    labelled: Path | LabelledCases | None = None
    unlabelled: Path | None = None
    from_expert: str | None = None
    name: str | None = None
    recipe: Path | None = None
    extends: str | None = None
    replaces: str | None = None
    labels: Mapping[int, str] = field(default_factory=dict)
    settings: Mapping[str, object] = field(default_factory=dict)
    seed: int = 0
    force: bool = False
    objective: Callable[..., SupervisedObjective] = SupervisedObjective

    def __post_init__(self) -> None:
        if not 0 <= self.seed < 2**63:
            raise GraftsegError(f"--seed is {self.seed}. Give a whole number from 0 to {2**63 - 1}.")


@dataclass(frozen=True)
class Job:
    """A request with its names resolved. `start` is the expert whose weights and licence the new one takes over.

    `served` are the cases of the kind that the new expert will segment: the unlabelled ones, if there are any.
    `budget` has a length even if the request's has none. `cache` can read the files that `writer` has staged.
    """

    request: Request
    name: str
    recipe: Recipe
    overrides: Overrides
    start: Expert | None
    extends: Expert | None
    replaces: Expert | None
    structures: Sequence[datasets.Structure]
    labelled: LabelledCases | None
    unlabelled: Cases | None
    served: Cases
    budget: Budget
    checkpoint: Checkpoint
    cache: ModelCache
    writer: Writer
    progress: Progress

    @property
    def planning(self) -> PlanningContext:
        return PlanningContext(self.budget, self.cache.compute, self.recipe, self.overrides)


def open_job(request: Request, cache: ModelCache, writer: Writer, progress: Progress) -> Job:
    """Check the request, and find its cases. No image is decoded yet."""
    model, threads = cache.model, cache.compute.threads
    name = name_for(model, request.name, request.replaces)
    if request.extends and request.replaces:
        raise GraftsegError("Give --extends or --replaces, not both.")
    extends = None if request.extends is None else model.expert(request.extends)
    replaces = None if request.replaces is None else latest_in_line(model, request.replaces)
    start = replaces if request.from_expert is None else model.expert(request.from_expert)
    overrides = Overrides.for_training(request.settings, bool(request.labelled), bool(request.unlabelled))
    recipe = recipe_for(request.recipe, start.recipe if start else None, start.name if start else "", overrides)
    recipe = _checked_recipe(recipe, request)

    labelled, unlabelled = request.labelled, None
    if isinstance(labelled, Path):
        labelled = LabelledCases.open(labelled, request.labels, recipe.reading, threads)
        labelled = labelled.with_labelled_structures(request.budget, progress)
    inherited = [datasets.Structure(s.name, s.value, frozenset({s.value})) for s in start.structures] if start else []
    structures = labelled.dataset.structures if labelled else inherited
    if request.unlabelled and recipe.adaptation:
        found = find_unlabelled(request.unlabelled, [each.name for each in structures if each.name])
        unlabelled = Cases(cases=tuple(shuffled(found)), settings=recipe.adaptation.reading, threads=threads)
    served = unlabelled or labelled
    assert served

    planning = PlanningContext(request.budget, cache.compute, recipe, overrides)
    budget = planning.budget_for(len(structures), len(served.cases), is_adapting=bool(unlabelled))
    # A run resumes from a checkpoint only if all of these are unchanged.
    data = [*map(str, structures)], [cases.identity for cases in (labelled, unlabelled) if cases]
    options = request.budget, request.from_expert, request.extends, request.replaces, request.seed, overrides
    checkpoint = Checkpoint(name, (options, recipe, data), cache, progress)
    return Job(
        request,
        name,
        recipe,
        overrides,
        start,
        extends,
        replaces,
        structures,
        labelled,
        unlabelled,
        served,
        budget,
        checkpoint,
        cache,
        writer,
        progress,
    )


def _checked_recipe(recipe: Recipe, request: Request) -> Recipe:
    """Refuse a recipe that cannot do what is asked. For `learn`, return it without its `adaptation` table."""
    if not request.unlabelled:
        if recipe.has_cycle:
            raise GraftsegError(f"The recipe '{recipe.name}' is for `adapt`. Leave --recipe out, or choose another.")
        return recipe.replace(adaptation=None)
    if recipe.gate or input_shape(recipe).is_slab:
        raise GraftsegError(f"The recipe '{recipe.name}' has a gate or a Swin backbone, and `adapt` takes neither.")
    if recipe.has_cycle and not request.labelled:
        raise GraftsegError(f"The recipe '{recipe.name}' translates the source's scans, so it needs --source.")
    return recipe
