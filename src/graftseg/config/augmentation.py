"""The parts of a plan that say how training crops are sampled and augmented."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from graftseg.config.base import Frozen, Share, Weight, stored_as


class Augmentation(Frozen):
    """Random changes to each training crop."""

    model_config = stored_as(intensity="tone", synthetic_lesions="planted")

    rotation_deg: Annotated[float, Field(ge=0, le=180)]
    """The largest rotation, in either direction."""
    zoom: Annotated[float, Field(ge=0, le=2)]
    """The largest natural logarithm of a scale factor."""
    mirror: bool
    """Whether crops are mirrored. Without it, prediction never mirrors either."""
    intensity: Weight
    """The strength of all changes of gamma, contrast, brightness and noise."""
    warp_px: Weight = 0.0
    """The standard deviation of an elastic deformation."""
    synthetic_lesions: tuple[str, ...] = ()
    """The structures of which synthetic examples are made inside their organ."""
    warp_probability: Share = 0.6
    """The share of crops that get the elastic deformation."""
    noise_probability: Share = 0.15
    """The share of crops that get Gaussian noise."""
    lesion_least_radius_px: PositiveFloat = 1.7
    """The least radius of a synthetic lesion."""
    lesion_most_radius: Share = 0.33
    """The greatest radius, as a share of the side of a square with the organ's area in the crop."""
    lesion_probability: Share = 0.15
    """The share of crops that get synthetic lesions. With many more, the network marks every faint spot."""
    lesion_inversion_probability: Share = 0.25
    """How often a synthetic lesion is brighter than its organ where the real ones are darker, or the reverse."""


class Sampling(Frozen):
    """Where training crops are taken. The plan's `focus` and `synthetic` are the shares of each kind of crop."""

    jitter: Share = 0.25
    """The farthest that a crop's centre is moved from the sampled point, as a share of the crop's side."""
    edge_margin: Annotated[float, Field(ge=0, le=0.5)] = 0.4
    """The least distance between a crop's centre and the scan's edge, as a share of the crop's side."""
    lesion_weight: Annotated[float, Field(gt=0, le=1000)] = 2.3
    """How many times as often a lesion is sampled as an organ, which the crops of its lesions show anyway."""
    organ_normalised_share: Share = 0.85
    """The share of crops from which the median of `inference.normalising_organ` is subtracted."""
    enough_synthetic: PositiveInt = 50
    """With fewer synthetic 2D images than this and than cases, they are sampled less, since they would be memorised."""
