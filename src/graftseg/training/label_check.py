"""Checking whether the labels belong to their images, so that a run which learned nothing is not stored."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from graftseg.config.training import LabelCheckSettings
from graftseg.runtime.errors import TrainingError
from graftseg.store.records import Training
from graftseg.training.edges import edge_alignment
from graftseg.transforms.slice_cache import Entry, SliceCache


@dataclass(frozen=True)
class LabelCheck:
    """A permutation test: each case's mask is laid over its own image, and over other cases' images.

    The test is passed if the outlines fit their own images' edges better, or if all masks are so alike that their
    pairing does not matter. `baseline_dice` is the mean Dice between the masks of two cases, in percent.
    """

    has_passed: bool
    baseline_dice: float
    settings: LabelCheckSettings

    @classmethod
    def of(cls, cache: SliceCache, entries: Sequence[Entry], settings: LabelCheckSettings) -> LabelCheck:
        cases = [entry for entry in entries if entry.foreground][: settings.tested_cases]
        if len(cases) < 3:  # a variance needs two controls
            return cls(True, 0, settings)
        alignments, overlaps = [], []
        for number, entry in enumerate(cases):
            depth = (np.median(np.concatenate(list(entry.foreground.values()))[:, 0]) + 0.5) / entry.slicing.count
            scale = min(settings.image_px / max(entry.size_px), 1)
            size = [max(round(side * scale), 2) for side in entry.size_px]
            compared = (cases[number:] + cases[:number])[: 1 + settings.controls]
            images, masks = zip(*(_slice(cache, each, depth, size) for each in compared), strict=True)
            alignments.append([edge_alignment(image, masks[0]) for image in images])
            present = masks[0].sum((1, 2)) > 0
            for other in masks[1:] if present.any() else ():
                shared, total = torch.minimum(masks[0], other).sum((1, 2)), (masks[0] + other).sum((1, 2))
                overlaps.append(float((200 * shared / total)[present].mean()))
        table = np.array(alignments)
        gains = (table[:, 0] - table[:, 1:].mean(1)) / (table[:, 1:].var(1, ddof=1).mean() ** 0.5 + 1e-6)
        least = max(settings.least_z_score / math.sqrt(len(cases)), settings.least_effect)
        baseline_dice = fmean(overlaps or [0])
        return cls(bool(gains.mean() > least) or baseline_dice > settings.same_masks_dice, baseline_dice, settings)

    def doubtful(self, names: Sequence[str], training: Training, force: bool) -> tuple[str, ...]:
        """Return the structures whose masks will need review, given the held-out Dice.

        Raise `TrainingError` if nothing was learned from labels that failed the test, unless `force`.
        """
        dice, steps, settings = training.validation_dice, training.steps, self.settings
        score = fmean(dice.values()) if dice else None
        least_dice = min(self.baseline_dice + settings.dice_above_baseline, settings.same_masks_dice)
        is_learned = score is not None and score >= least_dice
        if self.has_passed or is_learned or steps < settings.least_steps:
            is_early = (training.scored_step or steps) < settings.least_steps <= steps
            return tuple(names) if score is not None and score < settings.poor_dice and not is_early else ()
        if force:
            return tuple(names)
        baseline = f"two cases' masks agree to {self.baseline_dice:.0f} by chance"
        scored = "" if score is None else f" Held-out Dice is {score:.0f}, and {baseline}."
        raise TrainingError(
            "Nothing was learned, and nothing was stored: the masks fit other cases' images as well as their own."
            f"{scored} Likely causes: masks that are paired with the wrong images, masks that are flipped or shifted "
            "against their images, or a structure that these images do not show. Look at a few pairs in a viewer. "
            "To keep the expert anyway, add --force."
        )


def _slice(cache: SliceCache, entry: Entry, depth: float, size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the channels and each structure's soft mask, at the share `depth` of the scan's length."""
    planes, codes = cache.read(entry, int(depth * entry.slicing.count), *(slice(0, side) for side in entry.size_px))
    channels = planes.reshape(cache.preprocessing.channels, -1, *entry.size_px)
    maps = channels[:, channels.shape[1] // 2], entry.table.T[:, codes[len(codes) // 2]]
    image, masks = (
        F.interpolate(torch.from_numpy(each.astype(np.float32))[None], size, mode="bilinear", antialias=True)[0]
        for each in maps
    )
    return image, masks
