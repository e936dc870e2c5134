"""The adaptation paper's objective (Fig. 2, Eq. 7)."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from graftseg.networks.cycle import Cycle, patch_discriminator
from graftseg.networks.seeding import Seeded
from graftseg.training.losses.adversarial import discriminator_loss, least_squares
from graftseg.training.losses.prototypes import PrototypeLoss
from graftseg.training.losses.segmentation import segmentation_loss
from graftseg.training.objective import Objective
from graftseg.training.optimizers import Optimizer
from graftseg.transforms.sampling import Batch


@dataclass
class CyclePrototypes(Objective):
    """Cycle-consistent translation with adversarial, segmentation and prototype losses. Names follow the paper's.

    The discriminators take their own optimiser step inside `loss`. In order, they are for source images, target images,
    the outputs of G_S and those of G_T. `b_s` and `b_t` are the prototype losses against the two dictionaries.
    """

    network: Cycle
    sample_source: Callable[[], Batch]
    sample_target: Callable[[], Batch]

    def __post_init__(self) -> None:
        super().__post_init__()
        spec, settings = self.network.spec, self.network.spec.recipe.adaptation
        assert settings and settings.cycle
        self.cycle = settings.cycle
        widths = (spec.plan.preprocessing.planes,) * 2 + (spec.heads,) * 2
        with Seeded():
            self.discriminators = nn.ModuleList(map(patch_discriminator, widths))
        self.b_s, self.b_t = (
            PrototypeLoss(settings.prototypes, spec.heads, spec.recipe.decoder.widths[0]) for _ in range(2)
        )
        self.checkpointed.update({"discriminators": self.discriminators, "b_s": self.b_s, "b_t": self.b_t})
        self.checkpointed.to(self.compute.device)
        schedule = spec.recipe.schedule.replace(learning_rate=self.cycle.discriminator_rate)
        self._optimizer = Optimizer(self.discriminators, schedule)

    def loss(self, done: float) -> Tensor:
        source, target = self.sample_source().to(self.compute.device), self.sample_target().to(self.compute.device)
        g_s, g_t, cycle = self.network.source, self.network, self.cycle
        with self.compute.autocast():
            s = g_s.generate(source.images, source.coordinates)
            s_t = g_t.generate(s.translated, source.coordinates)
            t = g_t.generate(target.images, target.coordinates)
            t_s = g_s.generate(t.translated, target.coordinates)
        self.store_prototypes(s_t.features, source.targets)
        real = source.images, target.images, s.logits.sigmoid(), s_t.logits.sigmoid()
        fake = t.translated, s.translated, t_s.logits.sigmoid(), t.logits.sigmoid()

        self.discriminators.requires_grad_(True)
        pairs = zip(self.discriminators, real, fake, strict=True)
        torch.stack([discriminator_loss(d(a.detach()), d(b.detach())) for d, a, b in pairs]).sum().backward()
        self._optimizer.step(done)
        self.discriminators.requires_grad_(False)

        adversarial = torch.stack([least_squares(d(x), 1) for d, x in zip(self.discriminators, fake, strict=True)])
        consistency = F.l1_loss(s_t.translated, source.images) + F.l1_loss(t_s.translated, target.images)
        terms = [
            cycle.consistency * consistency,
            cycle.image_adversary * adversarial[:2].sum() + cycle.output_adversary * adversarial[2:].sum(),
            *(segmentation_loss(each.logits, source.targets, source.known, self.weights) for each in (s, s_t)),
            self.b_s(t_s.embedded, t_s.logits, False, done) + self.b_s(s.embedded, s.logits, True, done),
            self.b_t(t.embedded, t.logits, False, done) + self.b_t(s_t.embedded, s_t.logits, True, done),
        ]
        return torch.stack(terms).sum()
