"""How far a training run has come."""

from pydantic import BaseModel, Field

from graftseg.config.base import Frozen
from graftseg.store.records import CurvePoint


class Scores(Frozen):
    """Each structure's mean `dice` over this many whole held-out `cases`, which were scored after `step`."""

    step: int = 0
    cases: int = 0
    dice: dict[str, float] = Field(default_factory=dict)


class TrainingState(BaseModel):
    """`done` is the share of training that is finished. `losses` are those of the steps since the curve's end."""

    step: int = 0
    done: float = 0.0
    curve: list[CurvePoint] = []
    losses: list[float] = []
    scores: Scores | None = None

    def __str__(self) -> str:
        loss = f"  loss {self.curve[-1].loss:.3f}" if self.curve else ""
        dice = self.curve[-1].crop_dice if self.curve else None
        return f"step {self.step}{loss}" + ("" if dice is None else f"  validation Dice {dice:.1f}")
