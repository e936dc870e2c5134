"""Migration of old formats. Records and tensors are brought up to date as they are read, from a model or a `.graft`.

A field that an old record lacks takes the schema's default, unless `migrate_record` gives it another value. So a change
to a default needs a step here, which keeps the earlier value for the earlier formats.
"""

from collections.abc import Mapping
from typing import Any

from graftseg.store.records import FORMAT


class NewerFormatError(ValueError):
    """A later release wrote this record."""


def checked_format(fields: dict[str, Any], newest: int = FORMAT) -> dict[str, Any]:
    """Return the JSON unchanged, or raise `NewerFormatError` if its format is beyond `newest`."""
    if fields["format"] > newest:
        raise NewerFormatError(
            f"format {fields['format']} is newer than this release reads ({newest}). Upgrade graftseg."
        )
    return fields


def migrate_record(fields: dict[str, Any]) -> dict[str, Any]:
    """Return an expert's JSON with today's fields. Its `format` stays the one in which it was stored."""
    if checked_format(fields)["format"] < 5:
        # Formats 1 and 2 have no priors. In 3 and 4, only a structure that no case labelled lacks one.
        labelled = [each for each in fields["structures"] if dict(each).get("prior")] or fields["structures"]
        structures = [each | {"is_labelled": each in labelled} for each in fields["structures"]]
        fields = fields | {"structures": structures, "takeover_margin": 0.8}
    return fields


def migrate_tensors[Value](tensors: Mapping[str, Value]) -> dict[str, Value]:
    """Return a file's tensors under today's names.

    The record's format cannot tell which names a file has, since `export` writes a new record but keeps the files.
    """
    return {name.replace("colours", "channel_projection"): tensor for name, tensor in tensors.items()}
