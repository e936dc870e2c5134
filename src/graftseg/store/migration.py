"""Old formats. Records and tensors are brought up to date as they are read, from a model or a `.graft` alike.

A field that an old record lacks takes the schema's default, unless `migrate_record` gives it another value. So a
change to a default needs a step here, which keeps the earlier value for the earlier formats.
"""

from collections.abc import Mapping
from typing import Any

from graftseg.store.records import FORMAT


class NewerFormatError(ValueError):
    """A later release wrote this record."""

    def __init__(self, found: int) -> None:
        super().__init__(f"format {found} is newer than this release reads ({FORMAT}). Upgrade graftseg.")


def checked_format(fields: dict[str, Any]) -> dict[str, Any]:
    if fields["format"] > FORMAT:
        raise NewerFormatError(fields["format"])
    return fields


def migrate_record(fields: dict[str, Any]) -> dict[str, Any]:
    """Return an expert's JSON with today's fields. Its `format` still tells what it was stored as."""
    if checked_format(fields)["format"] < 5:
        # Formats 1 and 2 have no priors. In 3 and 4, only a structure that no case labelled lacks one.
        has_prior = [bool(dict(each).get("prior")) for each in fields["structures"]]
        pairs = zip(fields["structures"], has_prior, strict=True)
        structures = [each | {"is_labelled": own or not any(has_prior)} for each, own in pairs]
        fields = fields | {"structures": structures, "takeover_margin": 0.8}
    return fields


def migrate_tensors[Value](tensors: Mapping[str, Value]) -> dict[str, Value]:
    """Return a file's tensors under today's names. An exported expert keeps its files, so its format cannot tell."""
    return {name.replace("colours", "channel_projection"): tensor for name, tensor in tensors.items()}
