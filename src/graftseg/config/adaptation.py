"""The part of a recipe that only `adapt` reads."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from graftseg.config.base import Frozen, Share, Weight
from graftseg.config.training import ReadingSettings


class PrototypeSettings(Frozen):
    """The weights of the similarity and contrastive losses (Eq. 7), which begin after the share `warmup` of training.

    On the target, prototypes come from the pixels whose chance passes `confidence`.
    """

    similarity: Weight
    contrast: Weight
    dictionary: Annotated[int, Field(ge=1, le=10_000)]
    top_k: PositiveInt
    temperature: PositiveFloat
    confidence: Annotated[float, Field(ge=0.5, lt=1)]
    warmup: Share


class CycleSettings(Frozen):
    """The weights of the base losses, against 1 for segmentation."""

    consistency: Weight
    image_adversary: Weight
    output_adversary: Weight
    discriminator_rate: PositiveFloat


class AdaptationSettings(Frozen):
    """How `adapt` trains: by the paper's `cycle` if there is one, and otherwise with a teacher.

    `style` is the share of source crops that are restyled, and `teaching` the share of training with the teacher.
    With `anatomy`, its labels are held to the structures' priors. No result below `least_quality` is stored.
    """

    style: Share
    teaching: Share
    anatomy: bool
    least_quality: Share
    prototypes: PrototypeSettings
    cycle: CycleSettings | None = None
    reading: ReadingSettings = ReadingSettings(fingerprint_cases=12, fingerprint_share=0.02, reading_share=0.12)


class SelfTrainingPlan(Frozen):
    """The part of an adapted expert's plan that depends on the target's modality."""

    fading: tuple[Weight, Weight] = (0.9, 1.5)
    """When the source and domain randomisation begin and end to fade out, as shares of the teacher's time."""
    keeps_dim_rim: bool = True
    """Whether pseudo-labels keep an organ's rim where it is dimmer. In CT, what differs is a neighbour."""
