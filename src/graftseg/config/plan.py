"""The plan: the choices that were derived from an expert's data and budget."""

from typing import Annotated, Any, Self

from pydantic import (
    Field,
    PositiveInt,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from graftseg.config.adaptation import SelfTrainingPlan
from graftseg.config.augmentation import Augmentation, Sampling
from graftseg.config.base import Frozen, Share
from graftseg.config.prediction import Inference, Postprocessing
from graftseg.config.preprocessing import MAX_SLICE_PX, Preprocessing

_STORED_TOGETHER: dict[str, type[Frozen]] = {
    "preprocessing": Preprocessing,
    "inference": Inference,
    "postprocessing": Postprocessing,
}
"""In JSON, the keys of these tables share the one table "view", as the released formats have it."""


class Plan(Frozen):
    """A plan is stored with its expert. One of `minutes` and `steps` is the budget."""

    preprocessing: Preprocessing
    inference: Inference = Inference()
    postprocessing: Postprocessing = Postprocessing()
    sampling: Sampling = Sampling()
    augmentation: Augmentation
    crop_px: Annotated[int, Field(gt=0, le=MAX_SLICE_PX, multiple_of=16)]
    """The side of a training crop."""
    batch: PositiveInt
    """The number of crops in a training step."""
    focus: Share
    """The share of crops that are centred near a structure."""
    synthetic: Share = 0.0
    """The share of crops from synthetic 2D images with no finding, or with two."""
    decoder_layers: Annotated[int, Field(ge=1, le=64)] = 1
    """The number of layers at each of the decoder's two coarsest levels."""
    self_training: SelfTrainingPlan | None = None
    minutes: float | None
    steps: int | None

    @model_validator(mode="before")
    @classmethod
    def _split_view(cls, fields: Any) -> Any:
        if not (isinstance(fields, dict) and isinstance(fields.get("view"), dict)):
            return fields
        owners = {
            f.alias or key: name for name, part in _STORED_TOGETHER.items() for key, f in part.model_fields.items()
        }
        tables: dict[str, dict[str, object]] = {name: {} for name in _STORED_TOGETHER}
        for key, value in fields["view"].items():
            tables[owners.get(key, "preprocessing")][key] = value
        return {key: value for key, value in fields.items() if key != "view"} | tables

    @model_serializer(mode="wrap")
    def _join_view(self, serialise: SerializerFunctionWrapHandler, info: SerializationInfo) -> Any:
        fields = serialise(self)
        if info.by_alias is False:
            return fields
        return {"view": {key: value for name in _STORED_TOGETHER for key, value in fields.pop(name).items()}} | fields

    @model_validator(mode="after")
    def _has_no_roi_for_slabs(self) -> Self:
        if self.inference.roi and self.preprocessing.slab:
            raise ValueError("a network that predicts slabs takes no region of interest")
        return self

    @property
    def is_within_limits(self) -> bool:
        """Whether prediction takes bounded time and memory. A stored plan opens in any case."""
        preprocessing, inference = self.preprocessing, self.inference
        lengths_mm = (inference.step_mm, inference.smoothing_mm, *map(abs, preprocessing.context_mm))
        return preprocessing.planes <= 1024 and max(lengths_mm) <= 1000 * max(preprocessing.pixel_mm or 0, 1)

    @property
    def named_structures(self) -> set[str]:
        """The structures that prediction looks for by name."""
        roi = self.inference.roi
        return set(filter(None, (self.inference.normalising_organ, *(roi.frame if roi else ()))))

    def describe(self) -> str:
        """Summarise the plan in one line."""
        preprocessing, slices = self.preprocessing, len(self.preprocessing.context_mm)
        parts = (
            f"{self.steps} steps" if self.steps else f"{self.minutes:g} minutes",
            f"images resized to {preprocessing.side_px:g} px" if preprocessing.is_2d else None,
            None if preprocessing.is_2d else f"pixels of {preprocessing.pixel_mm:g} mm",
            f"{slices} slices at once" if slices > 1 else None,
            "a region of interest" if self.inference.roi else None,
            "a fixed intensity window" if any(preprocessing.windows) else "intensities scaled per scan",
            f"batches of {self.batch} crops of {self.crop_px} px",
            "mirrored" if self.augmentation.mirror else "never mirrored",
            *(f"synthetic {name}" for name in self.augmentation.synthetic_lesions),
        )
        return ", ".join(filter(None, parts))
