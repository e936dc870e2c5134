"""The plan: what was derived from an expert's data and budget. Prediction needs only its `view`."""

from typing import Annotated

from pydantic import Field

from graftseg.config.base import Frozen


class Window(Frozen):
    """One fixed scale for a channel whose values mean the same in every scan, such as CT."""

    low: float
    high: float
    centre: float
    spread: float


class Locating(Frozen):
    """Structures are first found on slices `gap_mm` apart, then drawn in a window of at least `window_px`.

    That needs all of `frame` to be found: the organs between which the rest lie. With none named, it needs
    every structure, each in one piece. A window that `follows` moves with the organs along the scan, and ends
    where they do. That first look is at slices scaled by `zoom`.
    """

    gap_mm: float
    window_px: int
    frame: tuple[str, ...] = ()
    follows: bool = False
    zoom: float = 1.0


class View(Frozen):
    """How a scan is shown to the network.

    A channel with no window is scaled by each scan's own statistics. A volume is cut into slices across
    `slice_axis` (0 axial, 1 coronal, 2 sagittal; None: as it was acquired), with pixels of `pixel_mm`, and
    each is shown with its neighbours at `context_mm`. A picture is scaled to the area of a square of `side_px`.
    Predictions are averaged over `flips`, each of which lists the axes to mirror (-1 across, -2 down).

    The network draws the middle slice or, for a `slab`, all that it is shown. Drawn slices are at most `step_mm`
    apart, or adjacent, and the rest are interpolated. Chances are blurred across slices by a Gaussian of
    `smoothing_mm`, and a voxel is labelled where they pass `threshold`. Once the organ `levelled_by` is located,
    its median is taken off the scan, so that a lesion is judged against its own organ. Drawn slices that are at most
    `sharing_mm` apart share the backbone's work. `content_share` is how much of their area the 2D training images
    filled, within any blank border.
    """

    windows: tuple[Window | None, ...]
    slice_axis: int | None = None
    pixel_mm: float | None = None
    side_px: float | None = None
    context_mm: tuple[float, ...] = (0.0,)
    flips: tuple[tuple[int, ...], ...] = ((),)
    locating: Locating | None = None
    slab: bool = False
    step_mm: float = 0.0
    smoothing_mm: float = 0.0
    threshold: float = 0.5
    levelled_by: str | None = None
    sharing_mm: float = 0.0
    content_share: Annotated[float, Field(gt=0, le=1)] | None = None

    @property
    def is_for_pictures(self) -> bool:
        return self.pixel_mm is None

    @property
    def channels(self) -> int:
        return len(self.windows)


class Augmentation(Frozen):
    """`zoom` is the largest natural log of a scale factor, and `tone` scales every change of intensity.

    `warp_px` is the spread of a smooth displacement. Synthetic lesions are made of the structures in `planted`.
    """

    rotation_deg: float
    zoom: float
    mirror: bool
    tone: float
    warp_px: float = 0.0
    planted: tuple[str, ...] = ()


class Plan(Frozen):
    """One of `minutes` and `steps` is the budget. `focus` is the share of crops centred on a structure.

    `synthetic` is the share that come from examples with no finding or with two, which are made from 2D images.
    """

    view: View
    crop_px: int
    batch: int
    focus: float
    augmentation: Augmentation
    minutes: float | None
    steps: int | None
    decoder_layers: int = 1
    synthetic: float = 0.0

    def describe(self) -> str:
        view = self.view
        scale = f"pictures scaled to {view.side_px:g} px" if view.is_for_pictures else f"pixels of {view.pixel_mm:g} mm"
        parts = (
            f"{self.steps} steps" if self.steps else f"{self.minutes:g} minutes",
            scale,
            f"{len(view.context_mm)} slices at once" if len(view.context_mm) > 1 else None,
            "located first" if view.locating else None,
            "a fixed intensity window" if any(view.windows) else "intensities scaled per scan",
            f"batches of {self.batch} crops of {self.crop_px} px",
            "mirrored" if self.augmentation.mirror else "never mirrored",
            *(f"synthetic {name}" for name in self.augmentation.planted),
        )
        return ", ".join(filter(None, parts))
