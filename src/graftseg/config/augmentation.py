"""The parts of a plan that say how training crops are sampled and augmented."""

from typing import Annotated

from pydantic import Field

from graftseg.config.base import Frozen, Weight, stored_as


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


class Sampling(Frozen):
    """Where training crops are taken."""
