"""Where an adaptation's knowledge comes from: labelled scans, or an expert alone."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from graftseg import datasets
from graftseg.config.budget import Budget
from graftseg.config.plan import Plan
from graftseg.config.recipe import Recipe
from graftseg.networks.cache import Library
from graftseg.planning.adaptation import check_kind, shared_plan, source_windows
from graftseg.planning.rules import batch_for, make_plan, with_anatomy
from graftseg.routing.placement import Placement
from graftseg.runtime.progress import Progress
from graftseg.store.records import Expert, Structure
from graftseg.training.adaptation.target import Glimpse
from graftseg.training.heads import describe_heads
from graftseg.training.hierarchy import Kinship
from graftseg.training.preparation import first_look, prepare
from graftseg.training.reading import Reader
from graftseg.transforms.slice_cache import Entry, SliceCache


@dataclass(frozen=True)
class Setting:
    """What is settled before the origin is read. `budget` has a length, and `given` is the user's."""

    recipe: Recipe
    placement: Placement
    kinship: Kinship
    glimpses: Sequence[Glimpse]
    budget: Budget
    given: Budget
    seed: int
    library: Library
    progress: Progress


@dataclass(frozen=True)
class Knowledge:
    """`plan` has the source's view. `scans` are its labelled cases, if it has any."""

    plan: Plan
    heads: Sequence[Structure]
    parents: Mapping[str, str]
    scans: tuple[SliceCache, list[Entry]] | None

    @property
    def cleaned_heads(self) -> list[Structure]:
        """Strays are far likelier than after `learn`, so organs that are nearly always whole are cleaned too.

        Not those that hold or overlap others, which clean-up could take along.
        """

        def is_whole(head: Structure) -> bool:
            is_alone = not head.overlaps and head.name not in self.parents.values()
            return bool(is_alone and head.prior and head.prior.is_organ and head.prior.is_single)

        return [head.model_copy(update={"single_piece": head.single_piece or is_whole(head)}) for head in self.heads]


@dataclass(frozen=True)
class LabelledScans:
    """`start` is an expert whose weights, and so whose view, the new one takes."""

    reader: Reader
    start: Expert | None

    @property
    def structures(self) -> Sequence[datasets.Structure]:
        return self.reader.dataset.structures

    @property
    def identity(self) -> object:
        return self.reader.identity

    @contextmanager
    def opened(self, setting: Setting, resumed: Plan | None) -> Iterator[Knowledge]:
        reader, names, recipe, compute = self.reader, setting.placement.names, setting.recipe, setting.library.compute
        prints = list(first_look(reader, setting.given).values())
        check_kind(prints[0].is_picture, setting.glimpses, "the source")
        plan = make_plan(
            prints, names, reader.dataset.channel_names, len(reader.cases), setting.budget, compute, recipe
        )
        windows = source_windows(plan.view, setting.glimpses)
        if self.start:
            reader.check_numbering(names, self.start, setting.library)
            shaped = {"view": self.start.plan.view, "decoder_layers": self.start.plan.decoder_layers}
            plan = plan.model_copy(update=shaped | {"crop_px": self.start.plan.crop_px})
        else:
            plan = shared_plan(plan, prints, setting.glimpses)
        plan = resumed or plan
        plan = plan.model_copy(update={"view": plan.view.model_copy(update={"windows": windows})})
        with SliceCache(plan.view, np.random.default_rng(setting.seed)) as cache:
            prepared = prepare(reader, cache, setting.given, setting.progress)
            parents = setting.kinship.parents(prepared.measured, {})
            heads = describe_heads(self.structures, setting.placement, (), prepared, parents)
            plan = with_anatomy(plan, prints, prepared.measured, names, parents, (), recipe)
            # The source's Dice says little of the target's, so only the user's split holds cases out.
            yield Knowledge(plan, heads, parents, (cache, [*prepared.training, *prepared.spare, *prepared.synthetic]))


@dataclass(frozen=True)
class StoredExpert:
    start: Expert

    @property
    def structures(self) -> Sequence[datasets.Structure]:
        return [datasets.Structure(s.name, s.value, frozenset({s.value})) for s in self.start.structures]

    @property
    def identity(self) -> object:
        return self.start.name

    @contextmanager
    def opened(self, setting: Setting, resumed: Plan | None) -> Iterator[Knowledge]:
        expert, placement, budget = self.start, setting.placement, setting.budget
        check_kind(expert.plan.view.is_for_pictures, setting.glimpses, f"'{expert.name}'")
        renamed = dict(zip((s.name for s in expert.structures), placement.names, strict=True))
        placed = zip(expert.structures, placement.names, placement.values, strict=True)
        heads = [*(s.model_copy(update={"name": name, "value": value}) for s, name, value in placed), *expert.guides]
        names = {head.name for head in expert.heads}
        nesting = {renamed.get(a, a): renamed.get(b, b) for a, b in expert.parents.items() if {a, b} <= names}
        view = expert.plan.view
        if view.locating:
            frame = tuple(renamed.get(name, name) for name in view.locating.frame)
            view = view.model_copy(update={"locating": view.locating.model_copy(update={"frame": frame})})
        changes = {
            "view": view,
            "batch": batch_for(setting.recipe, budget, setting.library.compute),
            "augmentation": expert.plan.augmentation.model_copy(update={"planted": ()}),
            "minutes": budget.minutes,
            "steps": budget.steps,
        }
        yield Knowledge(expert.plan.model_copy(update=changes), heads, setting.kinship.parents((), nesting), None)
