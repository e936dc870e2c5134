"""Whether the labels belong to their images, so that a run which learned nothing is not stored."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from graftseg.runtime.errors import TrainingError
from graftseg.store.records import Training
from graftseg.training.edges import edge_alignment
from graftseg.transforms.slice_cache import Entry, SliceCache

STEPS_TO_TELL = 40
_MOST_CASES, _LEAST_CASES, _CONTROLS = 32, 3, 5
_MOST_SIDE_PX = 192
_SIGNIFICANT, _LEAST_EFFECT = 2.5, 0.6
_BEYOND_CHANCE, _SAME_MASKS, _POOR = 25, 88, 20  # Dice in percent


@dataclass(frozen=True)
class LabelCheck:
    """A permutation test: each case's mask is laid over its own image, and over other cases' images.

    The outlines `follow_images` if they fit their own images' edges better, or if all masks are so alike that
    their pairing does not matter. `chance_dice` is that between the masks of two cases.
    """

    follow_images: bool
    chance_dice: float

    @classmethod
    def of(cls, cache: SliceCache, entries: Sequence[Entry]) -> LabelCheck:
        cases = [entry for entry in entries if entry.foreground][:_MOST_CASES]
        if len(cases) < _LEAST_CASES:
            return cls(True, 0)
        alignments, overlaps = [], []
        for number, entry in enumerate(cases):
            depth = (np.median(np.concatenate(list(entry.foreground.values()))[:, 0]) + 0.5) / entry.slicing.count
            scale = min(_MOST_SIDE_PX / max(entry.size_px), 1)
            size = [max(round(side * scale), 2) for side in entry.size_px]
            turn = (cases[number:] + cases[:number])[: 1 + _CONTROLS]
            images, masks = zip(*(_slice(cache, each, depth, size) for each in turn), strict=True)
            alignments.append([edge_alignment(image, masks[0]) for image in images])
            own = masks[0].sum((1, 2)) > 0
            for other in masks[1:] if own.any() else ():
                shared, total = torch.minimum(masks[0], other).sum((1, 2)), (masks[0] + other).sum((1, 2))
                overlaps.append(float((200 * shared / total)[own].mean()))
        table = np.array(alignments)
        gains = (table[:, 0] - table[:, 1:].mean(1)) / (table[:, 1:].var(1, ddof=1).mean() ** 0.5 + 1e-6)
        least = max(_SIGNIFICANT / math.sqrt(len(cases)), _LEAST_EFFECT)
        chance_dice = fmean(overlaps or [0])
        return cls(bool(gains.mean() > least) or chance_dice > _SAME_MASKS, chance_dice)

    def doubtful(self, names: Sequence[str], training: Training, force: bool) -> tuple[str, ...]:
        """The structures whose masks will need review, given the held-out Dice.

        Raises TrainingError if nothing was learned from labels that do not follow their images, unless `force`.
        """
        dice, steps = training.validation_dice, training.steps
        score = fmean(dice.values()) if dice else None
        is_learned = score is not None and score >= min(self.chance_dice + _BEYOND_CHANCE, _SAME_MASKS)
        if self.follow_images or is_learned or steps < STEPS_TO_TELL:
            is_early = (training.scored_step or steps) < STEPS_TO_TELL <= steps
            return tuple(names) if score is not None and score < _POOR and not is_early else ()
        if force:
            return tuple(names)
        scored = (
            ""
            if score is None
            else f" Held-out Dice is {score:.0f}, and two cases' masks agree to {self.chance_dice:.0f} by chance."
        )
        raise TrainingError(
            "Nothing was learned, and nothing was stored: the masks fit other cases' images as well as their own."
            f"{scored} Likely causes: masks that are paired with the wrong images, masks that are flipped or shifted "
            "against their images, or a structure that these images do not show. Look at a few pairs in a viewer. "
            "To keep the expert anyway, add --force."
        )


def _slice(cache: SliceCache, entry: Entry, depth: float, size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The channels, and each structure's soft mask, at this share of the scan's length."""
    planes, codes = cache.read(entry, int(depth * entry.slicing.count), *(slice(0, side) for side in entry.size_px))
    channels = planes.reshape(cache.preprocessing.channels, -1, *entry.size_px)
    maps = channels[:, channels.shape[1] // 2], entry.table.T[:, codes[len(codes) // 2]]
    image, masks = (
        F.interpolate(torch.from_numpy(each.astype(np.float32))[None], size, mode="bilinear", antialias=True)[0]
        for each in maps
    )
    return image, masks
