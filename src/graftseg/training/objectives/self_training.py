"""Adapting with a teacher: first any source alone, restyled, and then the target's vetted labels too."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from graftseg.config.adaptation import AdaptationSettings
from graftseg.training.losses.prototypes import PrototypeLoss
from graftseg.training.losses.segmentation import segmentation_loss
from graftseg.training.objective import Objective
from graftseg.training.pseudo_labels.teacher import Teacher
from graftseg.transforms.domain_sampling import Domain
from graftseg.transforms.sampling import Batch, Sampler

_FOLLOW_EVERY, _LABEL_EVERY = 4, 20
_LABELLED_PER_TRAINED_PX = 0.8
_LAST_LABELS = 0.92  # later ones would hardly be learned
_TRUSTED = (0.5, 0.85)  # the share of each structure's labels, at first and at the end
_SOURCE_SHARE = 0.45


@dataclass
class SelfTraining(Objective):
    """`sampler_of` draws crops from a domain. With no `source`, the `stored` prototypes stand in for the source's."""

    settings: AdaptationSettings
    source: Sampler | None
    teacher: Teacher
    sampler_of: Callable[[Domain], Sampler]
    stored: Tensor | None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._begins = 1 - self.settings.teaching if self.source else 0.0
        self._steps = 0
        self._target: Sampler | None = None
        self._prototyping: PrototypeLoss | None = None
        dictionaries = [self.memory]
        if self.settings.prototypes.similarity or self.settings.prototypes.contrast:
            classes, _, width = self.memory.entries.shape
            self._prototyping = PrototypeLoss(self.settings.prototypes, classes - 1, width).to(self.compute.device)
            self.carried["prototyping"] = self._prototyping
            dictionaries.append(self._prototyping.dictionary)
        if self.stored is not None and not self.source:
            for dictionary in dictionaries:
                dictionary.add(self.stored.transpose(0, 1).to(self.compute.device))

    def loss(self, done: float) -> Tensor:
        batch, sources = self._draw(done)
        batch = batch.to(self.compute.device)
        logits, features = self.logits_and_features(batch.images, batch.coordinates)
        self.remember(features[:sources], batch.targets[:sources])
        loss = segmentation_loss(logits, batch.targets, batch.known, self.weights)
        if self._prototyping is not None:
            parts = ((slice(sources, None), False), (slice(sources), True))
            terms = [
                self._prototyping(features[at], logits[at], is_source, done)
                for at, is_source in parts
                if len(logits[at])
            ]
            loss = loss + torch.stack(terms).sum()
        return loss

    def _draw(self, done: float) -> tuple[Batch, int]:
        """A batch, and how many of its first crops are the source's."""
        teacher, steps = self.teacher, self._steps
        self._steps += 1
        if steps % _FOLLOW_EVERY == 0:
            teacher.follow(self.network)
        if self.source and done < self._begins:
            return self.source.batch(), self.source.plan.batch
        late = (done - self._begins) / (1 - self._begins)
        support = float(np.interp(late, teacher.plan.fading, (1, 0)))
        if not self._target or (steps % _LABEL_EVERY == 0 and done < _LAST_LABELS):
            if self._target:
                plan = self._target.plan
                teacher.go_on(_LABELLED_PER_TRAINED_PX * _LABEL_EVERY * plan.batch * plan.crop_px**2, late)
            else:
                teacher.begin()
            trusted = teacher.trusted(float(np.interp(late, (0, 1), _TRUSTED)))
            self._target = self.sampler_of(trusted.less_styled(support))
        assert self._target
        if not self.source:
            return self._target.batch(), 0
        sources = max(round(support * _SOURCE_SHARE * self.source.plan.batch), 1)
        return self.source.batch(sources) + self._target.batch(max(self.source.plan.batch - sources, 1)), sources
