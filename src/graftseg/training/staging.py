"""A new expert's record, and its tensors as files that wait for it. `learn` and `adapt` begin and end alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

from safetensors.torch import save
from torch import Tensor

from graftseg.config.recipe import Recipe
from graftseg.networks.backbones.staging import Foundation, foundations, whole_encoder, without_paths
from graftseg.networks.cache import Library
from graftseg.routing.calibration import Calibration
from graftseg.routing.comparison import margin_for
from graftseg.routing.placement import Placement, stack_for
from graftseg.store.records import Acceptance, Expert, File, Structure, Training
from graftseg.store.writing import Writer
from graftseg.training.fitting import Fitted


@dataclass(frozen=True)
class Newcomer:
    """What is settled before any scan is read. `start` is the expert whose weights and licence it takes over."""

    name: str
    start: Expert | None
    recipe: Recipe
    backbone: Foundation
    calibration: Calibration
    library: Library
    writer: Writer

    @classmethod
    def of(cls, name: str, start: Expert | None, recipe: Recipe, cases: int, library: Library, writer: Writer) -> Self:
        backbone, encoder = foundations(recipe, start, library, writer)
        whole = partial(whole_encoder, encoder, recipe, start, library, writer)
        calibration = Calibration(encoder, whole, recipe.router, cases, library.compute.device)
        return cls(name, start, without_paths(recipe), backbone, calibration, library, writer)

    def stacks_on(self, family: str) -> tuple[str, ...]:
        if self.start:
            return self.start.stacks_on
        return stack_for(self.library.model, self.recipe, self.backbone.record, family)

    def record(
        self,
        placement: Placement,
        fitted: Fitted,
        training: Training,
        heads: Sequence[Structure],
        parents: dict[str, str],
        hosts: dict[str, tuple[str, ...]],
        prototypes: Tensor,
        replaces: Expert | None,
    ) -> Expert:
        supports, plan = self.calibration.supports(), fitted.blueprint.plan
        acceptance = Acceptance(
            **dict(supports.limits),
            supports=self._staged("-supports", supports.tensors),
            margin=margin_for(supports, plan.view, placement.family, self.library),
        )
        return Expert(
            name=self.name,
            family=placement.family,
            stacks_on=self.stacks_on(placement.family),
            replaces=replaces.name if replaces else None,
            succeeds=placement.succeeds,
            takeover_margin=1.0,
            structures=tuple(head for head in heads if not head.is_guide),
            guides=tuple(head for head in heads if head.is_guide),
            parents=parents,
            hosts=hosts,
            recipe=self.recipe,
            plan=plan,
            backbone=self.backbone.record,
            weights=self._staged("", fitted.weights),
            prototypes=self._staged("-prototypes", {"prototypes": prototypes}),
            acceptance=acceptance,
            training=training,
            licence=self.start.licence if self.start else None,
        )

    def _staged(self, suffix: str, tensors: Mapping[str, Tensor]) -> File:
        content = save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})
        return self.writer.stage("experts", self.name + suffix, ".safetensors", content)
