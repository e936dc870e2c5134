"""The parts of a recipe that say how cases are read, and how the network is optimised and validated."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from graftseg.config.base import Frozen, Share, Weight

Percent = Annotated[float, Field(ge=0, le=100)]

Side = Annotated[float, Field(gt=0, le=0.8)]


class LossWeights(Frozen):
    """The weights of the two terms of the segmentation loss."""

    dice: Weight
    """The weight of the soft Dice loss."""
    cross_entropy: Weight
    """The weight of the binary cross-entropy."""

    @model_validator(mode="after")
    def _has_a_loss(self) -> Self:
        if not self.dice + self.cross_entropy:
            raise ValueError("dice and cross_entropy are both 0, so nothing would be learned")
        return self


class Schedule(Frozen):
    """The optimiser and its learning rates."""

    optimizer: Literal["adamw", "muon"]
    """With "muon", Muon steps the weight matrices and AdamW steps the other weights."""
    learning_rate: PositiveFloat
    """The decoder's peak learning rate."""
    update_rate: PositiveFloat
    """The peak learning rate of the LoRA updates and of any gate."""
    weight_decay: Weight
    """The decoupled weight decay of the weight matrices."""
    warmup: Share
    """The share of training over which the learning rates rise linearly to their peak."""
    decay: Literal["linear", "cosine", "none"]
    """How the learning rates fall to zero after the warm-up."""
    batch: PositiveInt | None = None
    """The number of crops in a step. With null, the plan chooses it."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """Muon's momentum, and AdamW's first beta."""
    gradient_clip: PositiveFloat = 1.0
    """Gradients are clipped to this norm."""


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
    timeout_share: Share = 0.9
    """If this much time has passed when reading ends, the run is refused, since too little is left to train."""
    held_out_every: PositiveInt = 9
    """One held-out case is read after this many training cases, so that some are read even if time runs out."""
    synthetic_images: NonNegativeInt = 500
    """No more synthetic 2D images are made once there are this many."""
    synthetic_rounds: NonNegativeInt = 4
    """The most times that synthetic 2D images are made from one case."""
    second_lesion_share: Share = 0.6
    """How often a case also gives an image with a second lesion."""
    negative_sides: tuple[Side, Side] = (0.12, 0.7)
    """The least and the greatest side of a crop with no lesion, as shares of the image's."""
    second_lesion_sides: tuple[Side, Side] = (0.1, 0.3)
    """The same for a second lesion."""
    second_lesion_margin: Share = 0.15
    """The surroundings that are copied and blended in with a second lesion, as a share of its side."""
    held_out_share: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """The share of the patients who are held out for validation, unless the data has a split of its own."""
    most_held_out: NonNegativeInt = 20
    """The most patients who are held out. With 0, none are."""
    unlabelled_frames: PositiveInt = 3
    """The number of frames that are taken from an unlabelled time series."""
    unlabelled_step_px: Weight = 4.0
    """Of an unlabelled volume without context slices, only slices this many pixels apart are kept."""


class LabelCheckSettings(Frozen):
    """The permutation test of whether the masks belong to their images. Dice is in percent."""

    tested_cases: PositiveInt = 32
    """The most cases that are tested. With fewer than three, the labels are trusted."""
    controls: Annotated[int, Field(ge=2)] = 5
    """The number of other cases' images that each mask is compared with."""
    image_px: PositiveInt = 192
    """Larger slices are shrunk to this side for the test."""
    least_z_score: Weight = 2.5
    """The masks must fit their own images' edges better than the controls' by this many standard errors."""
    least_effect: Weight = 0.6
    """The masks must also fit them better by this many standard deviations."""
    same_masks_dice: Percent = 88.0
    """If different cases' masks agree to more than this Dice, their pairing with the images does not matter."""
    dice_above_baseline: Percent = 25.0
    """Masks that fail the test are accepted if held-out Dice is this far above that between two cases' masks."""
    poor_dice: Percent = 20.0
    """Below this held-out Dice, the expert's masks are marked for review."""
    least_steps: NonNegativeInt = 40
    """Before this step, a low held-out Dice does not show that nothing can be learned."""


class TrainingSettings(Frozen):
    """How a run is validated, and how its labels are checked."""

    curve_points: PositiveInt = 10
    """How many times in a run the loss and the Dice on held-out crops are recorded."""
    steps_between_points: NonNegativeInt = 40
    """The fewest steps between two of those records, so that validation stays a small part of a short run."""
    validation_crops: Annotated[int, Field(ge=1, le=10_000)] = 24
    """The number of held-out crops for those records."""
    validation_slabs: Annotated[int, Field(ge=1, le=1000)] = 6
    """The number of held-out crops if the network is 3D."""
    validation_cases: PositiveInt = 40
    """The most held-out cases that are scored whole."""
    validation_share: Share = 0.03
    """The share of the time budget that is kept for scoring them."""
    join_between: tuple[PositiveFloat, PositiveFloat] = (0.3, 0.75)
    """Automatically held-out cases are scored between these shares of training, and then trained on."""
    averaging_share: Share = 0.05
    """Those cases are scored with a moving average of the weights, which begins this share of training earlier."""
    averaging_rate: Share = 0.1
    """Each step moves that average this share of the way to the latest weights."""
    label_check: LabelCheckSettings = LabelCheckSettings()
