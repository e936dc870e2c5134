"""The part of a recipe that only `adapt` reads."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from graftseg.config.base import Frozen, Share, Weight
from graftseg.config.training import ReadingSettings

Count = Annotated[int, Field(ge=1, le=100)]
Factor = Annotated[float, Field(ge=0, le=100)]
Pixels = Annotated[float, Field(ge=1, le=1000)]


class PrototypeSettings(Frozen):
    """The adaptation paper's similarity and contrastive losses (Eq. 7)."""

    similarity: Weight
    """The weight of the similarity loss (Eq. 2 and 3)."""
    contrast: Weight
    """The weight of the contrastive loss (Eq. 4-6)."""
    dictionary: Annotated[int, Field(ge=1, le=10_000)]
    """The number of source prototypes that are kept for each class."""
    top_k: PositiveInt
    """The number of a class's most similar dictionary entries whose similarities are averaged."""
    temperature: PositiveFloat
    """The temperature of the contrastive loss."""
    confidence: Annotated[float, Field(ge=0.5, lt=1)]
    """The probability above which a target pixel counts towards a prototype."""
    warmup: Share
    """The share of training that passes before these losses begin."""


class CycleSettings(Frozen):
    """The adaptation paper's base losses. The segmentation loss has the weight 1."""

    consistency: Weight
    """The weight of the cycle-consistency loss."""
    image_adversary: Weight
    """The weight of the adversarial loss on translated images."""
    output_adversary: Weight
    """The weight of the adversarial loss on predicted probabilities."""
    discriminator_rate: PositiveFloat
    """The learning rate of the discriminators."""


class TargetReadingSettings(ReadingSettings):
    """How many target scans are read before training. They get less time than labelled cases do."""

    fingerprint_cases: PositiveInt = 12
    """The number of scans from which the plan is made."""
    fingerprint_share: Share = 0.02
    """After this time, `least_cases` are enough for the plan."""
    reading_share: Share = 0.12
    """After this time, the scans that have not been read are left out."""


class CropSettings(Frozen):
    """Where the training crops of `adapt` are taken."""

    from_source: Share = 0.45
    """The share of a batch that comes from the source once there are pseudo-labels."""
    on_false_positives: Share = 0.2
    """The share of target crops that are centred on one of the teacher's false positives."""
    beyond_ends: Share = 0.25
    """The share of crops that are moved across the slices, to show what lies beyond the ends of the organs."""


class RandomisationSettings(Frozen):
    """Domain randomisation. Probabilities are for each crop that is randomised."""

    target_share: Share = 0.6
    """How often target crops are randomised, as a share of `style`."""
    appearance_probability: Share = 0.5
    """The probability of each of a random intensity curve, a random convolution and blobs in the background."""
    artefact_probability: Share = 0.3
    """The probability of each of blurring or sharpening, a bias field and noise."""
    inversion_probability: Share = 0.3
    """The probability that a source crop is inverted, which is halved if both domains have a dark background."""
    structure_probability: Share = 0.5
    """The probability that a source crop's structures each get a brightness and a contrast of their own."""
    channel_probability: Share = 0.5
    """The probability that a source crop's channels are mixed, and also that each is randomised separately."""
    dark_background: Share = 0.1
    """Scans of which more than this share is dark have a dark background, which then stays dark."""


class TeacherSettings(Frozen):
    """When the teacher predicts pseudo-labels, and how many of them are trained on."""

    averaging_rate: Share = 0.2
    """How far each update moves the teacher's weights towards the student's."""
    average_every: PositiveInt = 4
    """The number of training steps between those updates."""
    first_cases: PositiveInt = 5
    """The number of scans that the first round labels however long it takes."""
    first_slices: PositiveInt = 1600
    """The number of slices after which the first round ends."""
    first_time_share: Share = 0.14
    """The share of the remaining time after which the first round ends."""
    label_every: Annotated[int, Field(ge=1, le=10**6)] = 20
    """The number of training steps between the later rounds."""
    labelled_per_trained_px: Factor = 0.8
    """The most pixels that those rounds predict for each pixel that is trained on."""
    relabellings: Factor = 4.0
    """The most times that a scan is labelled again, since each time its labels may drift further."""
    label_until: Share = 0.92
    """The share of training after which no scan is labelled, since its labels would hardly be learned."""
    margin_px: Pixels = 20.0
    """Every second time, a scan is labelled only in the slices within this distance of its organs."""
    trusted_shares: tuple[Share, Share] = (0.5, 0.85)
    """The share of each structure's best pseudo-labels that is trained on, at the start and at the end."""
    least_score: Share = 0.25
    """The score, from mean probability and fit to the prior, below which a pseudo-label is never trained on."""


class FilteringSettings(Frozen):
    """How a target scan is predicted, and how that prediction is filtered into pseudo-labels."""

    slice_step_px: Pixels = 3.0
    """The distance between the slices that are predicted, between which probabilities are interpolated."""
    nested_margin: Share = 0.3
    """A voxel is ignored if a nested structure's probability in it is this close to one half."""
    least_probability: Share = 0.05
    """The lowest threshold that is used to find an expected structure."""
    uncertain_probability: Share = 0.15
    """The probability above which a voxel may be ignored in place of being background."""
    false_positive_probability: Share = 0.3
    """The probability above which a voxel that was filtered out counts as a false positive."""
    confident_probability: Share = 0.8
    """The probability above which the teacher counts as confident."""
    bright_share: Share = 0.15
    """If this share of an organ's usual size is brighter than air, its dark voxels are removed."""
    candidates: Count = 4
    """The number of an organ's largest connected components from which one is selected."""
    prior_tolerance_sd: Factor = 1.5
    """Within this many standard deviations of the prior, a size or a position fits perfectly."""
    position_slack_px: Pixels = 8.0
    """The uncertainty that is added to the position of every connected component."""
    intensity_tolerance_sd: Factor = 3.0
    """Within this many standard deviations of an organ's intensity, a voxel matches it."""
    uniform_share: Share = 0.7
    """An organ of the usual size is filtered by intensity only if this share of it matches."""
    interior_share: Share = 0.45
    """An organ is too thin to be filtered by intensity if less than this share of it is off its outline."""
    opening_share: Share = 0.7
    """An organ's thin bridges are cut by a morphological opening if more than this share of it survives one."""
    small_share: Share = 0.85
    """An organ that is predicted at less than this share of its usual size may grow into matching tissue."""
    growth_factor: Share = 0.2
    """The factor by which the threshold of such an organ is lowered."""
    reach_px: Pixels = 4.0
    """The distance from an organ up to which matching tissue is ignored."""
    growing_reach_px: Pixels = 7.0
    """That distance for an organ that may grow."""


class ChannelMappingSettings(Frozen):
    """The trials with which `adapt --from` finds how to feed the target's channels to the expert."""

    least_cases: PositiveInt = 2
    """The least number of scans on which a trial is scored."""
    most_cases: PositiveInt = 12
    """The most scans on which a trial is scored."""
    most_slices: PositiveInt = 100
    """Between those limits, a trial is scored on about this many slices."""
    time_share: Share = 0.15
    """The share of the time budget after which no other mapping is tried."""
    most_channels: PositiveInt = 4
    """Each channel is tried alone only if the target has at most this many."""
    norm_batches: Count = 8
    """The number of batches from which the batch norms take the target's statistics."""
    norm_crops: Count = 12
    """The number of crops in each of those batches."""


class QualitySettings(Frozen):
    """How the quality of the adapted expert is estimated without labels."""

    least_cases: PositiveInt = 3
    """The number of scans that are used however long it takes."""
    most_cases: PositiveInt = 40
    """The most scans that are used."""
    most_slices: PositiveInt = 500
    """The most slices that are used, unless `least_cases` scans have more."""
    time_share: Share = 0.035
    """The share of the time budget that is reserved for the estimates."""
    missed_share: Share = 2 / 3
    """A structure whose quality is below this share of `least_quality` counts as not found."""
    thickness_tolerance_sd: Factor = 1.5
    """Within this many standard deviations of the prior, a thickness fits perfectly."""
    contact_tolerance: Annotated[float, Field(ge=0.01, le=1)] = 0.2
    """The share of a structure's surface by which its contact with another may differ from the prior's."""
    edge_alignment: Annotated[float, Field(gt=0.5, le=1)] = 0.62
    """The alignment with the image's edges from which an outline fits perfectly, where a random outline has 0.5."""


DEFAULT_FILTERING, DEFAULT_QUALITY = FilteringSettings(), QualitySettings()
"""The report also estimates the quality of experts that were not adapted, and so have no such settings."""


class AdaptationSettings(Frozen):
    """How `adapt` trains: with the paper's `cycle` if that table is given, and otherwise by self-training."""

    style: Share
    """The share of source crops that get domain randomisation."""
    teaching: Share
    """The share of training, at its end, that uses pseudo-labels. Without a source, all of it does."""
    anatomy: bool
    """Whether pseudo-labels are filtered with the structures' priors."""
    least_quality: Share
    """The estimated quality below which no expert is stored."""
    compared_cases: PositiveInt = 8
    """The most target scans from which the label hierarchy between the new expert and its family is found."""
    prototypes: PrototypeSettings
    cycle: CycleSettings | None = None
    reading: TargetReadingSettings = TargetReadingSettings()
    crops: CropSettings = CropSettings()
    randomisation: RandomisationSettings = RandomisationSettings()
    teacher: TeacherSettings = TeacherSettings()
    filtering: FilteringSettings = DEFAULT_FILTERING
    channel_mapping: ChannelMappingSettings = ChannelMappingSettings()
    quality: QualitySettings = DEFAULT_QUALITY


class SelfTrainingPlan(Frozen):
    """The part of an adapted expert's plan that depends on the target's modality."""

    fading: tuple[Weight, Weight] = (0.9, 1.5)
    """When the source and domain randomisation begin and end to fade out, as shares of the teacher's time."""
    keeps_dim_rim: bool = True
    """Whether pseudo-labels keep an organ's rim where it is dimmer. In CT, another intensity means another tissue."""
