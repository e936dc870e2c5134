"""The parts of a plan that only prediction uses. `predict --set` can override each of their keys."""

from typing import Annotated

from pydantic import Field, PositiveInt

from graftseg.config.base import Frozen, Millimetres, Share, stored_as

Flip = Annotated[tuple[Annotated[int, Field(ge=-2, le=-1)], ...], Field(max_length=2)]


class RegionOfInterest(Frozen):
    """A coarse pass over a few slices finds the organs, and only the region around them is then segmented."""

    gap_mm: Millimetres
    """The distance between the slices of the coarse pass."""
    window_px: PositiveInt
    """The least side of the region."""
    frame: tuple[str, ...] = ()
    """The organs between which all other structures lie. With none named, every structure has to be found."""
    follows: bool = False
    """Whether the region moves with the organs from slice to slice, and ends where they end."""
    zoom: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The scale of the slices in the coarse pass."""


class Inference(Frozen):
    """How the network is run over a scan to give probabilities."""

    model_config = stored_as(roi="locating", normalising_organ="levelled_by")

    flips: Annotated[tuple[Flip, ...], Field(min_length=1, max_length=4)] = ((),)
    """Test-time mirroring. Each entry lists the axes to mirror: -1 is across and -2 is down."""
    roi: RegionOfInterest | None = None
    """With null, whole slices are segmented."""
    normalising_organ: str | None = None
    """This organ's median is subtracted from the scan, so that a lesion is compared with its own organ."""
    step_mm: Millimetres = 0.0
    """The network runs on slices at most this far apart. The slices between them are interpolated."""
    smoothing_mm: Millimetres = 0.0
    """The standard deviation of a Gaussian that blurs the probabilities across slices."""
    sharing_mm: Millimetres = 0.0
    """Where slices are at most this far apart, the backbone runs on every second one."""


class Postprocessing(Frozen):
    """How probabilities become labels."""

    threshold: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """A voxel is labelled where its probability is above this."""
    cleanup: bool = True
    """Whether likely false positives are removed: small connected components, and organs outside the scan."""
    second_lesion_probability: Share = 0.9
    """A small connected component that could be a second lesion is kept if its probability anywhere is above this."""
