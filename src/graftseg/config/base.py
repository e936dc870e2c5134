"""The base class and the number types of every schema."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

Share = Annotated[float, Field(ge=0, le=1)]


Weight = Annotated[float, Field(ge=0)]


class Frozen(BaseModel):
    """A value that is read from a file: checked once, and never changed."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)
