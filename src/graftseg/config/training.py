"""The parts of a recipe that say how cases are read, and how the network is optimised and validated."""

from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from graftseg.config.base import Frozen, Share, Weight


class LossWeights(Frozen):
    dice: Weight
    cross_entropy: Weight

    @model_validator(mode="after")
    def _has_a_loss(self) -> Self:
        if not self.dice + self.cross_entropy:
            raise ValueError("dice and cross_entropy are both 0, so nothing would be learned")
        return self


class Schedule(Frozen):
    """`learning_rate` is the decoder's, `update_rate` the low-rank updates'. No `batch`: the plan's."""

    optimizer: Literal["adamw", "muon"]
    learning_rate: PositiveFloat
    update_rate: PositiveFloat
    weight_decay: Weight
    warmup: Share
    decay: Literal["linear", "cosine", "none"]
    batch: PositiveInt | None = None


class ReadingSettings(Frozen):
    """How many cases are read before training. Shares are of the time budget."""

    fingerprint_cases: PositiveInt = 32
    """The number of cases from which the plan is made."""
    fingerprint_share: Share = 0.06
    """After this time, `least_cases` are enough for the plan."""
    reading_share: Share = 0.25
    """After this time, the cases that have not been read are left out."""
    least_cases: PositiveInt = 5
    """The number of cases that are read however long it takes."""
    search_share: Share = 0.15
    """The time for finding one labelled case of each structure."""
    measured_cases: PositiveInt = 200
    """The number of cases from which the structures' shapes and priors are measured."""
    synthetic_images: NonNegativeInt = 500
    """About the most synthetic 2D images that are made."""
    synthetic_rounds: NonNegativeInt = 4
    """The most times that one case is used for them."""
    second_lesion_share: Share = 0.6
    """How often a case also gives an image with a second lesion."""
    unlabelled_frames: PositiveInt = 3
    """The number of frames that are taken from an unlabelled time series."""
    unlabelled_step_px: Weight = 4.0
    """Of an unlabelled volume without context slices, only slices this many pixels apart are kept."""


class TrainingSettings(Frozen):
    """How a run is validated, and how its labels are checked."""
