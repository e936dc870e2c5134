"""The recipe: the choices that are made before any data is seen. docs/recipes.md lists its keys."""

from collections.abc import Callable
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt

from graftseg.config.adaptation import AdaptationSettings
from graftseg.config.base import Frozen
from graftseg.config.planning import PlanningSettings
from graftseg.config.routing import RouterSettings
from graftseg.config.sources import ModelSource
from graftseg.config.training import LossWeights, ReadingSettings, Schedule, TrainingSettings


class LoraSettings(Frozen):
    """The `rank` of the LoRA updates, and the earlier experts whose updates lie frozen under a new one."""

    rank: Annotated[int, Field(ge=1, le=256)]
    stack: Literal["family", "all", "none"]


class DecoderSettings(Frozen):
    """`kind` is a key of `networks.decoders`. `widths` are the channels at 1/2 to 1/16 of the input's size."""

    kind: str
    widths: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt]


class GateSettings(Frozen):
    """Experts share one pass, and each token goes to the one whose text suits it best."""

    encoder: ModelSource


class Recipe(Frozen):
    """An expert that was not adapted is stored without `adaptation`.

    With `wide_context`, the network is given more neighbouring slices than is worthwhile on a CPU.
    """

    name: str
    backbone: ModelSource
    updates: LoraSettings
    decoder: DecoderSettings
    objective: LossWeights
    schedule: Schedule
    router: RouterSettings
    wide_context: bool = False
    reading: ReadingSettings = ReadingSettings()
    planning: PlanningSettings = PlanningSettings()
    training: TrainingSettings = TrainingSettings()
    gate: GateSettings | None = None
    adaptation: AdaptationSettings | None = None

    @property
    def has_cycle(self) -> bool:
        """Whether the network is the adaptation paper's pair of generators."""
        return bool(self.adaptation and self.adaptation.cycle)

    def with_sources(self, change: Callable[[ModelSource], ModelSource]) -> Self:
        """Return the recipe with `change` applied to every pretrained model that it names."""
        router = self.router.replace(encoder=self.router.encoder and change(self.router.encoder))
        gate = self.gate and self.gate.replace(encoder=change(self.gate.encoder))
        return self.replace(backbone=change(self.backbone), router=router, gate=gate)
