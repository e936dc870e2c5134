"""Whether scans may be mirrored or turned without making their labels wrong."""

import re
from collections.abc import Sequence

import numpy as np
import torch

from graftseg.planning.fingerprint import Fingerprint
from graftseg.planning.shapes import in_plane

_SIDES = re.compile(r"left|right|(?<![a-z])(l|r|lt|rt|sin|dex)(?![a-z])", re.IGNORECASE)


def may_mirror(prints: Sequence[Fingerprint], names: Sequence[str], axis: int) -> bool:
    """Only if no name speaks of a side, and no structure keeps to one side of the scan or of another."""
    if any(_SIDES.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)) for name in names):
        return False
    across = np.array([[in_plane(s.centre, axis)[1] if s else np.nan for s in p.shapes] for p in prints])
    from_others = across[:, :, None] - across[:, None, :]
    places = np.concatenate([across, from_others.reshape(len(prints), -1)], 1)
    seen = np.isfinite(places).sum(0).clip(1)
    # A side counts when it is kept to in most cases, by more than a centred structure would wander.
    lean = np.abs(np.nansum(np.sign(places) * (np.abs(places) > 0.05), 0)) / seen
    return bool((lean < 0.6).all())


def has_no_upright(prints: Sequence[Fingerprint]) -> bool:
    """Whether the mean picture looks the same when turned, as skin and cells do and anatomy does not."""
    thumbnails = torch.stack([each.thumbnail for each in prints])
    if len(thumbnails) < 2:
        return False
    mean = thumbnails.mean(0)
    change = (mean - mean.rot90()).square().mean() / thumbnails.var(0).mean().clamp(min=1e-6)
    return bool(change < 0.15 + 4 / len(thumbnails))
