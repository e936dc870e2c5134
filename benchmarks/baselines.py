"""The experts paper's baselines, on the default network and through graftseg's own training loop.

Each keeps one network: it starts from the first step's weights, gains heads for the new structures, and trains all
of its low-rank updates and its decoder. They differ in what holds the old structures in place.
"""

import copy
import math
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

import graftseg
from graftseg.config.budget import Budget
from graftseg.config.training import LossWeights, ReadingSettings
from graftseg.networks.cache import ModelCache
from graftseg.networks.segmenter import Segmenter
from graftseg.runtime.devices import Compute
from graftseg.runtime.progress import Progress
from graftseg.store.folder import Snapshot
from graftseg.store.writing import writing
from graftseg.training.cases import LabelledCases
from graftseg.training.job import Request
from graftseg.training.losses.segmentation import segmentation_loss
from graftseg.training.objectives.supervised import SupervisedObjective
from graftseg.training.pipeline import train_expert
from graftseg.transforms.sampling import Batch

_DISTILLATION = 10.0
_SOFT = LossWeights(dice=0, cross_entropy=1)
_POD = 1.0
_SURE = 1e-3  # an entropy below this always counts as confident


@dataclass(frozen=True)
class Seen:
    """A network's view of a batch: the backbone's tokens, the decoder's maps, and the logits."""

    tokens: Tensor
    maps: list[Tensor]
    logits: Tensor


@dataclass
class FineTuning(SupervisedObjective):
    """Nothing holds them. `old` marks their heads, which get no loss, not even as background."""

    old: Tensor
    teacher: Segmenter = field(init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.teacher = copy.deepcopy(self.network).eval().requires_grad_(False)

    def loss(self, done: float) -> Tensor:
        batch = self.next_batch()
        student, new = self.seen(self.network, batch), ~self.old
        labelled = segmentation_loss(student.logits[:, new], batch.targets[:, new], batch.known[:, new], self.weights)
        return labelled + self.holding(student, batch)

    def holding(self, student: Seen, batch: Batch) -> Tensor | float:
        return 0.0

    def seen(self, network: Segmenter, batch: Batch) -> Seen:
        maps = []
        hooks = [up.register_forward_hook(lambda *call: maps.append(call[-1].float())) for up in network.decoder.ups]
        with self.compute.autocast():
            tokens = network.encode(batch.images, batch.coordinates)
            logits, _ = network.decode(batch.images, tokens)
        for hook in hooks:
            hook.remove()
        return Seen(torch.cat(tokens, 1).float(), maps, logits)


class LwF(FineTuning):
    """Li and Hoiem, 2017: the old heads are distilled from the network as it was."""

    def holding(self, student: Seen, batch: Batch) -> Tensor:
        return _DISTILLATION * self.difference(student, self.seen(self.teacher, batch))

    def difference(self, student: Seen, teacher: Seen) -> Tensor:
        probabilities = teacher.logits[:, self.old].sigmoid()
        return segmentation_loss(student.logits[:, self.old], probabilities, torch.ones_like(probabilities), _SOFT)


class ILT(LwF):
    """Michieli and Zanuttigh, 2019: so are the encoder's features."""

    def difference(self, student: Seen, teacher: Seen) -> Tensor:
        return super().difference(student, teacher) + F.mse_loss(student.tokens, teacher.tokens)


class PLOP(FineTuning):
    """Douillard et al., 2021: the old network labels the background where it is sure, and Local POD holds the maps."""

    def holding(self, student: Seen, batch: Batch) -> Tensor:
        teacher = self.seen(self.teacher, batch)
        logits = teacher.logits[:, self.old]
        is_new = batch.targets[:, ~self.old].sum(1, keepdim=True) > 0.5
        labels = (logits > 0) & ~is_new
        entropy = F.binary_cross_entropy_with_logits(logits, logits.sigmoid(), reduction="none") / math.log(2)
        medians = [
            entropy.where(labels == side, torch.nan).transpose(0, 1).flatten(1).nanmedian(1).values[:, None, None]
            for side in (True, False)
        ]
        sure = ((entropy <= torch.where(labels, *medians).clamp(min=_SURE)) | is_new).float()
        pseudo = segmentation_loss(student.logits[:, self.old], labels.float(), sure, self.weights)
        pairs = zip((student.tokens, *student.maps), (teacher.tokens, *teacher.maps), strict=True)
        pod = torch.stack([(local_pod(ours) - local_pod(theirs)).norm(dim=1).mean() for ours, theirs in pairs]).mean()
        return sure.mean() * pseudo + _POD * math.sqrt(len(self.old) / int((~self.old).sum())) * pod


def local_pod(maps: Tensor) -> Tensor:
    """(batch, channels, H, W) to unit vectors: the squares' row and column means within 1, 4 and 16 regions."""
    squares, (height, width) = maps.square(), maps.shape[2:]
    sizes = [size for parts in (1, 2, 4) for size in ((height, parts), (parts, width))]
    return F.normalize(torch.cat([F.adaptive_avg_pool2d(squares, size).flatten(1) for size in sizes], 1))


BASELINES = {"fine-tuning": FineTuning, "lwf": LwF, "ilt": ILT, "plop": PLOP}


def learn_baseline(
    baseline: str,
    model: graftseg.Model,
    data: Path,
    name: str,
    minutes: float | None,
    steps: int | None,
    threads: int | None,
) -> graftseg.Model:
    """`data` declares the old structures and holds only the new. Returns a model of the one network, beside `model`."""
    (first,) = Snapshot.open(model.folder).experts
    old = {structure.name: structure for structure in first.structures}
    compute = Compute.choose(None, threads)
    heads = [structure.name in old for structure in graftseg.check(data).dataset.structures]
    objective = partial(BASELINES[baseline], old=torch.tensor(heads, device=compute.device))
    # `learn` would leave out the old structures, which no case labels. A baseline needs their heads.
    cases = LabelledCases.open(data, {}, ReadingSettings(), compute.threads)
    budget = Budget(minutes, steps, time.monotonic())
    request = Request(budget=budget, labelled=cases, name=name, replaces=first.name, objective=objective)
    with writing(model.folder) as writer, compute.in_use():
        expert = train_expert(request, ModelCache(writer.draft(), compute), writer, Progress())

    # The new labels cannot show how the old structures are cleaned up, or where they lie.
    changes = {
        "structures": tuple(old.get(structure.name, structure) for structure in expert.structures),
        "plan": expert.plan.replace(inference=expert.plan.inference.replace(roi=None)),
        "family": name,
        "replaces": None,
        "acceptance": first.acceptance,
    }
    alone, source = model.folder.with_name("baseline"), Snapshot.open(model.folder)
    whole = expert.replace(**changes)
    with writing(alone) as writer:
        for file in whole.files:
            shelf, stem = Path(file.path).parent.name, Path(file.path).stem.rpartition("-")[0]
            writer.stage(shelf, stem, ".safetensors", source.read(file))
        writer.commit(whole)
    return graftseg.Model(alone, threads=threads, quiet=True)
