"""Why a mask should be looked at before it is used."""

from typing import Literal

from graftseg.recipes import Frozen

Reason = Literal["truncated", "implausible", "unusual_scan", "reoriented", "low_quality", "edited"]


class Review(Frozen):
    """One doubt about a mask. `structure` is None where the doubt is about the whole scan."""

    structure: str | None = None
    reason: Reason
