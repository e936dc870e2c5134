"""The parts of a plan that only prediction uses. `predict --set` can override each of their keys."""

from typing import Annotated

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from graftseg.config.base import Frozen, Share, Weight, stored_as

Flip = Annotated[
    tuple[Annotated[int, Field(ge=-2, le=-1)], ...], AfterValidator(lambda axes: tuple(dict.fromkeys(axes)))
]
ZoomAndShift = tuple[Annotated[float, Field(ge=0.5, le=2)], Annotated[int, Field(ge=0, lt=16)]]

_ZOOMS_AND_SHIFTS = (1.0, 0), (1.0, 8), (0.88, 4), (0.88, 12), (1.14, 4), (1.14, 12)


class RegionOfInterest(Frozen):
    """A coarse pass over a few slices finds the organs, and only the region around them is then segmented."""

    gap_mm: NonNegativeFloat
    """The distance between the slices of the coarse pass."""
    window_px: PositiveInt
    """The least side of the region."""
    frame: tuple[str, ...] = ()
    """The organs between which all other structures lie. With none named, every structure has to be found."""
    follows: bool = False
    """Whether the region moves with the organs from slice to slice, and ends where they end."""
    zoom: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The scale of the slices in the coarse pass."""
    margin_px: NonNegativeInt = 16
    """The margin that is added around the organs, on each side."""


class OrientationSearch(Frozen):
    """When a volume is flipped or transposed against its header. A fit is the organs' anatomical fit, from 0 to 1."""

    routing_slices: PositiveInt = 10
    """The number of slices that are routed in each orientation, if the scan is refused or unusual as it is stored."""
    most_distance: Weight = 2.0
    """No other orientation is routed for a scan that lies beyond this many times the accepted distance."""
    nearer_share: Share = 0.8
    """The router takes another orientation if that shortens the distance to less than this share."""
    first_slices: PositiveInt = 4
    """The number of slices that are segmented in every orientation."""
    finalists: PositiveInt = 3
    """The number of orientations that are then compared on more slices."""
    final_slices: PositiveInt = 10
    """The number of slices on which those are compared."""
    trusted_fit: Share = 0.7
    """With this fit, the header's orientation is trusted, except for the order of the slices."""
    trusted_fit_without_header: Share = 0.9
    """The fit at which the axes of an array without an affine are trusted."""
    reversing_fit: Share = 0.35
    """Below this fit, the slices are also tried in reverse order."""
    gain_factor: Annotated[float, Field(ge=1)] = 1.2
    """Another orientation has to multiply the fit by more than this."""
    least_gain: Share = 0.1
    """Another orientation also has to add more than this to the fit."""
    confidence_slack: Share = 0.01
    """To overrule a header, an orientation may lower the organs' mean probability by less than this."""


class Inference(Frozen):
    """How the network is run over a scan to give probabilities."""

    model_config = stored_as(roi="locating", normalising_organ="levelled_by")

    flips: Annotated[tuple[Flip, ...], Field(min_length=1, max_length=4)] = ((),)
    """Test-time mirroring. Each entry lists the axes to mirror: -1 is across and -2 is down."""
    zooms_and_shifts: Annotated[tuple[ZoomAndShift, ...], Field(min_length=1, max_length=64)] = _ZOOMS_AND_SHIFTS
    """The test-time augmentation of `--quality best`. Each entry is a zoom, and a shift in pixels."""
    roi: RegionOfInterest | None = None
    """With null, whole slices are segmented."""
    normalising_organ: str | None = None
    """This organ's median is subtracted from the scan, so that a lesion is compared with its own organ."""
    padded_below: Share = 0.7
    """A 2D image's blank border is cropped if its content fills less than this times the training images' share."""
    padded_below_if_unknown: Share = 0.52
    """Where that share is not known, the border is cropped if the content fills less than this share."""
    step_mm: NonNegativeFloat = 0.0
    """The network runs on slices at most this far apart. The slices between them are interpolated."""
    smoothing_mm: NonNegativeFloat = 0.0
    """The standard deviation of a Gaussian that blurs the probabilities across slices."""
    sharing_mm: NonNegativeFloat = 0.0
    """Where slices are at most this far apart, the backbone runs on every second one."""
    slab_overlap: Annotated[float, Field(ge=0, le=0.4)] = 0.125
    """A 3D network's prediction is discarded in this share of a slab, at each end that another slab covers."""
    orientation: OrientationSearch = OrientationSearch()


class Plausibility(Frozen):
    """How a predicted structure is compared with its prior. Deviations are the prior's standard deviations."""

    usual_deviations: Weight = 1.5
    """A size or a position within this many deviations fits perfectly."""
    position_slack: Annotated[float, Field(ge=0.001, le=100)] = 0.15
    """This share of an organ's diameter is added to the deviation of its position."""
    fragment_deviations: Weight = 3.0
    """A fragment of an organ is more than this many deviations too small."""
    fragment_share: Share = 0.25
    """A fragment also has less than this share of the organ's usual size."""
    confident_probability: Share = 0.86
    """From this mean probability on, a structure counts as confidently found."""
    full_fit_probability: Annotated[float, Field(gt=0.5, le=1)] = 0.93
    """Below this mean probability, a structure's fit falls, to 0 at one half."""
    truncated_share: Share = 0.12
    """A structure at the scan's edge is truncated if less than this share of the training scans cut it there."""
    truncated_share_if_small: Share = 0.33
    """The share that applies instead to a structure that is more than one deviation too small."""
    tube_diameters: Weight = 4.0
    """For a prior without such shares: a structure longer than this many diameters is a tube, and never truncated."""
    spanning_share: Share = 0.6
    """For such a prior: a structure that spans more than this share of the scan is never truncated."""


class ReviewSettings(Frozen):
    """When an organ is listed for review as implausible."""

    size_deviations: Weight = 3.5
    """Its size is more than this many standard deviations from the usual one."""
    least_position_fit: Share = 0.02
    """Its position among the other organs fits less than this."""
    least_anatomical_fit: Share = 0.35
    """It was not found confidently, and all organs together fit less than this."""
    expected_presence: Share = 0.99
    """It is missing, although more than this share of the training cases had it."""


class Postprocessing(Frozen):
    """How probabilities become labels."""

    threshold: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """A voxel is labelled where its probability is above this."""
    negligible_probability: Annotated[float, Field(ge=0, le=0.5)] = 0.018
    """In each slice, a structure's probability counts as 0 outside the box in which it is above this."""
    cleanup: bool = True
    """Whether likely false positives are removed: small connected components, and organs outside the scan."""
    least_component_share: Share = 0.5
    """Of a structure that has one connected component, any with less than this share of the largest is removed."""
    second_lesion_probability: Share = 0.9
    """A small connected component that could be a second lesion is kept if its probability anywhere is above this."""
    hosted_component_share: Share = 0.1
    """A lesion without a known host can get one from a component with at least this share of its largest."""
    plausibility: Plausibility = Plausibility()
    review: ReviewSettings = ReviewSettings()
