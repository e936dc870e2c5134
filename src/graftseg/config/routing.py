"""The part of a recipe that says how scans are routed to an expert."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from graftseg.config.base import Frozen, Share
from graftseg.config.sources import ModelSource

Factor = Annotated[float, Field(ge=1, le=100)]
Positive = Annotated[float, Field(ge=0.001, le=100)]
Count = Annotated[int, Field(ge=0, le=480)]  # with more, an exported expert could have too many supports to import


class CalibrationSettings(Frozen):
    """Which features an expert keeps as supports, and how the distance up to which it accepts a scan is set."""

    extra_scans: Count = 32
    """The number of scans beyond the supports, which only help to set the accepted distance."""
    most_thumbnails: Annotated[int, Field(ge=1, le=1000)] = 200
    """No further scan is added after this many thumbnails. A volume has three, and a 2D image one."""
    extra_slices: Count = 160
    """About this many slices from other depths are added, so that a part of a volume has neighbours too."""
    most_slice_triples: PositiveInt = 6
    """One volume gives at most this many sets of three such slices."""
    most_crops: Count = 24
    """At most this many crops of 2D training images are added."""
    distance_scale: Positive = 1.0
    """The accepted distance is multiplied by this. More accepts more scans."""
    quantile_patients: Annotated[int, Field(ge=2)] = 10
    """With the default encoder and this many patients, the 99th percentile of their own distances is used."""
    quantile_margin: Factor = 1.1
    """The accepted distance is then at least this many times that percentile."""
    most_usual_share: Share = 0.95
    """With the default encoder, a scan beyond this share of the accepted distance is always marked as unusual."""
    deviations: Annotated[float, Field(ge=0, le=10)] = 3.8
    """With another encoder or method, the accepted distance is this far out in a log-normal fit to the scans' own."""
    least_distance: Positive = 0.15
    """That fit accepts at least this distance, since near copies do not show how far the next scan may lie."""
    default_distance: Positive = 0.4
    """This distance is accepted where there are too few scans for that fit."""


class RouterSettings(Frozen):
    """How scans are matched to an expert's supports, which are features of its training scans."""

    supports: Annotated[int, Field(ge=2, le=1024)]
    """The most training scans whose features are kept."""
    method: Literal["neighbours", "spread", "nearest"]
    """The distance: to each slice's nearest neighbours, Mahalanobis, or to the nearest scan."""
    backbone_blocks: PositiveInt
    """With no `encoder`, features come from this many of the backbone's first blocks."""
    encoder: ModelSource | None = None
    """The pretrained model that gives the features."""
    neighbours: PositiveInt = 5
    """The number of nearest supports with which a slice is compared."""
    ridge: Positive = 0.3
    """The ridge of the Mahalanobis distance, relative to the supports' mean squared distance from their mean."""
    modality_penalty: Factor = 2.0
    """The distance is multiplied by this if the scan differs in being a CT, or in being in colour."""
    size_penalty: Annotated[float, Field(ge=0, le=2)] = 1.0
    """The exponent of the factor by which an unusual spacing or extent lengthens the distance. 0 ignores them."""
    safety_margin: Factor = 1.02
    """A new expert's margin is the least that keeps earlier families' training scans with them, times this."""
    covering_factor: Factor = 1.05
    """A replacement takes all scans if the old scans' distance to it, over that to each other, is below this."""
    same_source_factor: Factor = 1.15
    """It also does if each set of scans is at most this many times further from the other set than from itself."""
    calibration: CalibrationSettings = CalibrationSettings()
