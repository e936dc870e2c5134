"""Self-training: first on the source alone, with domain randomisation, and then on the target's pseudo-labels too."""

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


@dataclass
class SelfTraining(Objective):
    """The segmentation loss on labels and pseudo-labels, plus the prototype losses if the recipe weights them.

    `sampler_of` makes the sampler of a domain. With no `source`, the `stored_prototypes` stand in for the source's.
    """

    settings: AdaptationSettings
    source: Sampler | None
    teacher: Teacher
    sampler_of: Callable[[Domain], Sampler]
    stored_prototypes: Tensor | None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._steps = 0
        self._target: Sampler | None = None
        self._prototype_loss: PrototypeLoss | None = None
        dictionaries, settings, device = [self.prototype_bank], self.settings.prototypes, self.compute.device
        if settings.similarity or settings.contrast:
            classes, _, width = self.prototype_bank.entries.shape
            self._prototype_loss = PrototypeLoss(settings, classes - 1, width).to(device)
            self.checkpointed["prototyping"] = self._prototype_loss
            dictionaries.append(self._prototype_loss.dictionary)
        if self.stored_prototypes is not None and not self.source:
            for dictionary in dictionaries:
                dictionary.add(self.stored_prototypes.transpose(0, 1).to(device))

    def loss(self, done: float) -> Tensor:
        batch, sources = self._next_batch(done)
        batch = batch.to(self.compute.device)
        logits, features = self.logits_and_features(batch.images, batch.coordinates)
        self.store_prototypes(features[:sources], batch.targets[:sources])
        loss = segmentation_loss(logits, batch.targets, batch.known, self.weights)
        if self._prototype_loss is not None:
            terms = [
                self._prototype_loss(features[crops], logits[crops], is_source, done)
                for crops, is_source in ((slice(sources, None), False), (slice(sources), True))
                if len(logits[crops])
            ]
            loss = loss + torch.stack(terms).sum()
        return loss

    def _next_batch(self, done: float) -> tuple[Batch, int]:
        """Run the teacher if it is due. Return a batch, and how many of its first crops are from the source."""
        teacher, settings, source, step = self.teacher, self.settings.teacher, self.source, self._steps
        self._steps += 1
        if step % settings.average_every == 0:
            teacher.average.update(self.network.own_weights())
        start = 1 - self.settings.teaching if source else 0.0
        if source and done < start:
            return source.batch(), source.plan.batch
        progress = (done - start) / (1 - start)
        fade = float(np.interp(progress, teacher.plan.fading, (1, 0)))
        if not self._target or (step % settings.label_every == 0 and done < settings.label_until):
            if self._target:
                plan, labelled_steps = self._target.plan, settings.labelled_per_trained_px * settings.label_every
                teacher.label_more(labelled_steps * plan.batch * plan.crop_px**2, progress)
            else:
                teacher.label_first()
            trusted = teacher.trusted(float(np.interp(progress, (0, 1), settings.trusted_shares)))
            self._target = self.sampler_of(trusted.less_randomised(fade))
        if not source:
            return self._target.batch(), 0
        sources = max(round(fade * self.settings.crops.from_source * source.plan.batch), 1)
        return source.batch(sources) + self._target.batch(max(source.plan.batch - sources, 1)), sources
