"""The base class and the number types of every schema."""

from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

Share = Annotated[float, Field(ge=0, le=1)]
Weight = Annotated[float, Field(ge=0)]


class Frozen(BaseModel):
    """An immutable value that is validated when it is read from a file or from a user's settings."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        defer_build=True,
        validate_by_name=True,
        serialize_by_alias=True,
    )

    def replace(self, **changes: object) -> Self:
        """Return a copy with these fields changed. The new values are not validated."""
        assert changes.keys() <= type(self).model_fields.keys(), changes.keys()
        return self.model_copy(update=changes)


def stored_as(**keys: str) -> ConfigDict:
    """Give fields another key in JSON. Stored models and `info --json` keep the keys that were released."""
    return ConfigDict(alias_generator=lambda name: keys.get(name, name))


def describe_faults(error: ValidationError) -> str:
    """List each invalid key with its fault, on one line."""
    faults = (
        (".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")) for fault in error.errors()
    )
    return "; ".join(f"{key}: {message}" if key else message for key, message in faults)
