"""The rules for augmentation: how strong it is, and whether scans may be mirrored or rotated freely."""

import re
from collections.abc import Sequence

import numpy as np
import torch

from graftseg.config.augmentation import Augmentation
from graftseg.config.planning import AugmentationRules
from graftseg.config.preprocessing import Preprocessing
from graftseg.planning.fingerprint import Fingerprint
from graftseg.planning.shapes import in_plane

_SIDES = re.compile(r"left|right|(?<![a-z])(l|r|lt|rt|sin|dex)(?![a-z])", re.IGNORECASE)


def plan_augmentation(
    epochs: float, mirror: bool, is_rotatable: bool, preprocessing: Preprocessing, rules: AugmentationRules
) -> Augmentation:
    """Plan an augmentation that is stronger the more often training will see each case."""
    strength = round(min(max((epochs / 8) ** 0.22, 0.8), 1.45), 2)
    has_context = len(preprocessing.context_mm) > 1
    if has_context:  # neighbouring slices are much alike, so they count as fewer examples
        strength = min(max(strength, 1), 1.2)
    rotates_freely = is_rotatable or (mirror and preprocessing.is_2d and strength > 1.3)
    return Augmentation(
        rotation_deg=180 if rotates_freely else rules.base_rotation_deg * strength,
        zoom=strength / 4,
        mirror=mirror,
        intensity=strength,
        warp_px=rules.base_warp_px * strength * has_context,
    )


def may_mirror(cases: Sequence[Fingerprint], names: Sequence[str], axis: int, rules: AugmentationRules) -> bool:
    """Allow mirroring only if no name mentions a side, and no structure keeps to a side of the scan or of another."""
    if any(_SIDES.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)) for name in names):
        return False
    from_middle = np.array([[in_plane(s.centre, axis)[1] if s else np.nan for s in case.shapes] for case in cases])
    from_others = from_middle[:, :, None] - from_middle[:, None, :]
    offsets = np.concatenate([from_middle, from_others.reshape(len(cases), -1)], 1)
    sides = np.sign(offsets) * (np.abs(offsets) > rules.side_offset)
    imbalance = np.abs(np.nansum(sides, 0)) / np.isfinite(offsets).sum(0).clip(1)
    return bool((imbalance < rules.one_sided_share).all())


def has_no_upright(cases: Sequence[Fingerprint], rules: AugmentationRules) -> bool:
    """Return whether the mean image is unchanged by a quarter turn. That holds for skin and cells, not for anatomy."""
    if len(cases) < 2:
        return False
    thumbnails = torch.stack([case.thumbnail for case in cases])
    mean = thumbnails.mean(0)
    change = (mean - mean.rot90()).square().mean() / thumbnails.var(0).mean().clamp(min=1e-6)
    return bool(change < rules.upright_change + 4 / len(cases))
