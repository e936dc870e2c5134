"""The part of a recipe that says how scans are routed to an expert."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from graftseg.config.base import Frozen
from graftseg.config.sources import ModelSource


class RouterSettings(Frozen):
    """How scans are matched to an expert's supports.

    With no `encoder`, features come from the backbone's first `backbone_blocks`.
    """

    supports: Annotated[int, Field(ge=2, le=1024)]
    method: Literal["neighbours", "spread", "nearest"]
    backbone_blocks: PositiveInt
    encoder: ModelSource | None = None
