"""The part of a plan that says how a scan becomes the network's input."""

from typing import Annotated, Self

from pydantic import Field, PositiveFloat, model_validator

from graftseg.config.base import Frozen

MAX_SLICE_PX = 8192
"""The longest side of a slice at the plan's pixel size. Beyond it, the header's spacing is wrong."""


class Window(Frozen):
    """A fixed intensity scale, for a channel whose values mean the same in every scan, such as CT."""

    low: float
    """Lower values are clipped to this."""
    high: float
    """Higher values are clipped to this."""
    centre: float
    """The value that becomes 0."""
    spread: PositiveFloat
    """The difference from the centre that becomes about 1."""

    @model_validator(mode="after")
    def _is_in_order(self) -> Self:
        if self.low > self.high:
            raise ValueError("low is above high")
        return self


class Preprocessing(Frozen):
    """Resampling and intensity normalisation. Training and prediction use the same."""

    windows: Annotated[tuple[Window | None, ...], Field(min_length=1)]
    """One intensity window for each channel. With null, each scan is normalised by its own statistics."""
    slice_axis: Annotated[int, Field(ge=0, le=2)] | None = None
    """The axis across which a volume is sliced: 0 axial, 1 coronal, 2 sagittal, or null for as it was acquired."""
    pixel_mm: PositiveFloat | None = None
    """The pixel size to which a volume's slices are resampled."""
    side_px: Annotated[float, Field(gt=0, le=MAX_SLICE_PX)] | None = None
    """A 2D image is resized to the area of a square with this side."""
    context_mm: Annotated[tuple[float, ...], Field(min_length=1)] = (0.0,)
    """The offsets of the slices that the network is given together."""
    slab: bool = False
    """Whether the network predicts all of those slices, or only the middle one. The network declares this."""
    content_share: Annotated[float, Field(gt=0, le=1)] | None = None
    """How much of their area the 2D training images filled, inside any blank border."""
    cache_oversampling: Annotated[float, Field(ge=1, le=8)] = 1.15
    """How much finer than the pixel size training caches its slices, so that zooming in still finds detail."""
    foreground_samples: Annotated[int, Field(ge=1, le=100_000)] = 200
    """How many voxels of each structure in a case are cached as the centres of training crops."""

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if (self.pixel_mm is None) == (self.side_px is None):
            raise ValueError("volumes take pixel_mm and 2D images take side_px")
        return self

    @property
    def is_2d(self) -> bool:
        return self.pixel_mm is None

    @property
    def channels(self) -> int:
        return len(self.windows)

    @property
    def planes(self) -> int:
        """The number of input planes: one for each channel of each slice."""
        return self.channels * len(self.context_mm)
