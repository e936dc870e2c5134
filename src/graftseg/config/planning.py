"""The part of a recipe that holds the constants of the planning rules. docs/plan.md explains the rules."""

from typing import Annotated

from pydantic import Field

from graftseg.config.base import Frozen, Share, Weight

Count = Annotated[int, Field(ge=1, le=1_000_000)]
Factor = Annotated[float, Field(ge=0.1, le=100)]
Side = Annotated[float, Field(ge=16, le=4096)]
Offsets = Annotated[tuple[Annotated[int, Field(ge=-100, le=100)], ...], Field(min_length=1)]


class ResolutionRules(Frozen):
    """The pixel size. Sides are those of a resampled slice, for five minutes on two cores."""

    thickness_px: Factor = 6.5
    """The thickness that the thinnest structure should have."""
    least_thickness_px: Factor = 2.0
    """Downsampling never leaves a structure thinner than this."""
    filled_side_px: Side = 104
    """The side to which a slice is downsampled if one structure fills it."""
    usual_side_px: Side = 320
    """The largest side, unless a structure would then be thinner than `least_thickness_px`."""
    most_side_px: Side = 2048
    """The largest side in any case."""
    most_upsampling: Factor = 2.0
    """The largest factor by which a slice is upsampled."""
    upsampled_side_px: Side = 224
    """The largest side to which a slice is upsampled."""
    isotropic_side_px: Side = 208
    """The largest side to which the slices of a nearly isotropic volume are upsampled."""
    isotropic_ratio: Factor = 3
    """A volume is nearly isotropic if its slices are at most this many of its own pixels apart."""


class SliceRules(Frozen):
    """The slices of a volume. Distances between slices are in the plan's pixels."""

    least_step_px: Factor = 1.5
    """Slices that are closer than this differ too little to be given to the network separately."""
    dense_px: Factor = 2.5
    """Slices that are at most this far apart get many context slices."""
    near_px: Factor = 4
    """Slices that are at most this far apart get one context slice on each side."""
    dense_offsets: Offsets = (-5, -2, -1, 0, 1, 2, 5)
    """The context slices of a dense volume, counted from the predicted one."""
    wide_offsets: Offsets = (-10, -6, -3, -2, -1, 0, 1, 2, 3, 6, 10)
    """The context slices of a dense volume if the recipe has `wide_context`."""
    as_acquired_ratio: Factor = 5
    """A volume whose slices are more than this many of its own pixels apart is always sliced as it was acquired."""
    smoothing_slices: Weight = 0.8
    """The standard deviation with which probabilities are smoothed across slices, counted in slices."""
    least_smoothed_slices: Weight = 4
    """Probabilities are smoothed only if every structure spans this many slices."""
    sharing_px: Weight = 2.0
    """Where smoothed slices are at most this far apart, the backbone runs on every second one."""


class CropRules(Frozen):
    """The size and the number of training crops."""

    cpu_side_px: Side = 112
    """The side of a crop on a CPU, for five minutes on two cores."""
    gpu_side_px: Side = 160
    """The side of a crop on a GPU."""
    cpu_batch: Count = 6
    """The batch size on a CPU, for five minutes on two cores."""
    gpu_batch: Count = 32
    """The largest batch size for each GPU. One process cannot read more crops while the GPU computes."""
    per_core_minute: Count = 900
    """The crops that one core trains on in a minute. It is not measured, so that load cannot change a plan."""
    cores_per_gpu: Count = 32
    """The number of cores that a GPU counts as."""


class AugmentationRules(Frozen):
    """Which augmentation is safe, and how much of it is used at a strength of 1."""

    base_rotation_deg: Annotated[float, Field(ge=0, le=120)] = 25
    """The largest rotation of scans that have an upright orientation."""
    base_warp_px: Weight = 2.5
    """The elastic deformation of volumes that have context slices."""
    side_offset: Share = 0.05
    """A structure lies to one side if its centre is this share of half the scan's width away."""
    one_sided_share: Share = 0.6
    """Nothing is mirrored if a structure's cases on one side outnumber those on the other by this share of all."""
    upright_change: Weight = 0.15
    """2D images have an upright if a quarter turn changes their mean by more than this share of their variance."""


class StructureRules(Frozen):
    """Which structures count as organs, and which are cleaned up to one connected component."""

    organ_cases: Count = 8
    """The number of cases that it takes to recognise an organ."""
    lesion_cases: Count = 50
    """The number of cases that it takes to show that any other structure has a single component."""
    connected_share: Share = 0.95
    """A structure is connected in a case if its largest component has this share of its voxels."""
    connected_cases: Share = 0.98
    """A structure is cleaned up only if it is connected in this share of the cases."""
    attached_voxels: Weight = 2
    """A nested structure is attached to its organ if it extends beyond it by at most its own size and this margin."""
    overlap_share: Share = 0.05
    """Two structures overlap above this share of either one. Less is only disagreement about their border."""


class RoiRules(Frozen):
    """Whether prediction finds a region of interest first. It is bounded by a few landmark organs."""

    slack_px: Weight = 8
    """The distance by which a structure may extend beyond the landmark organs."""
    position_scatter: Weight = 0.15
    """A lone structure is a landmark only if its centre has at most this standard deviation, on a scale of -1 to 1."""
    most_gap_slices: Factor = 5
    """The slices of the coarse pass are at most this many predicted slices apart."""
    coarse_zoom: Annotated[float, Field(ge=0.1, le=1)] = 0.7
    """The scale of the coarse pass, unless the organs hold lesions."""
    short_share: Share = 0.8
    """The region follows the organs if they span less than this share of a scan's length."""
    compact_share: Share = 0.5
    """A region with less than this share of a slice's area is always used, since it improves Dice."""
    time_share: Weight = 0.85
    """A larger region is used if it takes at most this share of the time for a whole scan."""


class LesionRules(Frozen):
    """Which structures get synthetic lesions."""

    least_contrast: Weight = 0.6
    """A lesion is visible if it differs from its organ by this many of the organ's standard deviations."""
    least_examples: Count = 3
    """The number of cases in which it has to be visible."""
    organ_annotated_share: Share = 0.8
    """Scans are normalised by the organ's median only if this share of the lesion's cases has the organ too."""


class NestingRules(Frozen):
    """Which structure lies inside which, within the new labels and between them and the family's predictions."""

    enclosed_share: Share = 0.7
    """A structure is nested if another surrounds this share of its surface, or covers it in this share of cases."""
    cavity_width: Share = 0.4
    """The least width of a cavity, as a share of its wall's, if both are in one label map."""
    predicted_cavity_width: Share = 0.2
    """The least width of a cavity if either is predicted. It is lower, since nothing forced the wall to have a hole."""
    cavity_position_scatter: Weight = 0.06
    """In three cases of four, a cavity lies within this share of its wall's extent of its usual position."""
    cavity_width_scatter: Weight = 0.3
    """The largest standard deviation of a cavity's log width. A ventricle has about 0.15, and a liver tumour 0.75."""
    cavity_cases: Count = 5
    """With fewer cases than this, a cavity's usual position is taken to be the centre of its wall."""
    hole_share: Share = 0.25
    """A structure that fills this share of a hole in another counts as inside it."""
    compared_cases: tuple[Count, Count, Count] = (3, 8, 40)
    """The number of cases that are compared for a structure that lies in no earlier one, in one, and in several."""
    comparison_share: Share = 0.1
    """The share of the time budget for those comparisons."""
    host_share: Share = 0.25
    """An earlier structure may be a host of a new one if it holds this share of it on average."""
    hosted_share: Share = 0.75
    """A structure has several hosts if together they hold this share of it."""
    duplicate_dice: Annotated[float, Field(ge=0, le=100)] = 70
    """From this Dice on, a new structure is reported as a likely duplicate of an earlier one."""
    auxiliary_share: Share = 0.12
    """The share of the time budget for predicting auxiliary labels."""


class AdaptationRules(Frozen):
    """How `adapt` makes one plan for both the source and the target."""

    coarsening: Annotated[float, Field(ge=0.25, le=4)] = 1.25
    """The factor by which pixels are larger than in `learn`. Context transfers between modalities, and detail less."""
    thick_ratio: Factor = 2.0
    """The target decides the slice axis if its slices are at least this many of its own pixels apart."""
    context_px: Factor = 5.0
    """Context slices are used if the slices of both are at most this many of the plan's pixels apart."""
    ct_fading: tuple[Weight, Weight] = (0.4, 0.8)
    """The plan's `self_training.fading` for a CT target."""


class PlanningSettings(Frozen):
    """What the rules aim for when they derive a plan from the data and the budget."""

    resolution: ResolutionRules = ResolutionRules()
    slices: SliceRules = SliceRules()
    crops: CropRules = CropRules()
    augmentation: AugmentationRules = AugmentationRules()
    structures: StructureRules = StructureRules()
    roi: RoiRules = RoiRules()
    lesions: LesionRules = LesionRules()
    nesting: NestingRules = NestingRules()
    adaptation: AdaptationRules = AdaptationRules()
    ct_share: Share = 0.9
    """A channel that is not named CT gets a fixed window if this share of the cases has Hounsfield units."""
    many_structures: Count = 5
    """From this number of structures on, the decoder is deeper, and smoothed probabilities get `lowered_threshold`."""
    lowered_threshold: Annotated[float, Field(gt=0, lt=1)] = 0.4
    """The threshold for many smoothed structures. The small ones are under-segmented, and smoothing erodes them."""
