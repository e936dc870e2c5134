"""The adaptation paper's equations as plain loops, against the vectorised losses."""

import itertools
import math
from statistics import fmean

import pytest
import torch
from torch.nn import functional as F

from graftseg.config.recipe_files import load_recipe
from graftseg.training.losses.prototypes import (
    Dictionary,
    PrototypeLoss,
    class_masks,
    contrastive_loss,
    prototypes,
    similarity_loss,
)

CLASSES, WIDTH = 4, 5


def cosine(u, v):
    return float(u @ v / (u.norm() * v.norm()))


def plain_prototypes(embedded, labels):
    """Eq. 1, for one image. A label of -1 is an uncertain pixel."""
    found = sorted(set(labels.tolist()) - {-1})
    return {m: sum(z for z, y in zip(embedded.T, labels, strict=True) if y == m) / (labels == m).sum() for m in found}


def plain_similarity(embedded, labels):
    centres = plain_prototypes(embedded, labels)
    within = [fmean(1 - cosine(c, z) for z in embedded.T[labels == m]) for m, c in centres.items()]
    between = [1 + cosine(a, b) for a, b in itertools.combinations(centres.values(), 2)]
    return fmean(within or [0]) + fmean(between or [0])


def plain_contrast(centres, stored, k, temperature):
    losses = []
    for m, centre in centres.items():
        v = {c: fmean(sorted(cosine(centre, d) for d in own)[-k:]) for c, own in stored.items() if own}
        if m in v:
            others = sum(math.exp(v[i] / temperature) for i in v if i != m)
            losses.append(-math.log(math.exp(v[m] / temperature) / (others + math.exp(v[m] / temperature))))
    return fmean(losses or [0])


@pytest.fixture(params=range(3))
def images(request):
    """Four images: with all classes, with some, with one, and with none."""
    generator = torch.Generator().manual_seed(request.param)
    labels = torch.stack([torch.randint(-1, high, (40,), generator=generator) for high in (CLASSES, 2, 1, 0)])
    embedded = torch.randn(4, WIDTH, 40, generator=generator).requires_grad_()
    return embedded, labels, F.one_hot(labels + 1, CLASSES + 1)[..., 1:].mT.float()


def test_prototypes_are_class_means_and_zero_for_a_missing_class(images):
    embedded, labels, masks = images
    for centres, z, y in zip(prototypes(embedded, masks), embedded, labels, strict=True):
        expected = plain_prototypes(z, y)
        torch.testing.assert_close(centres, torch.stack([expected.get(m, torch.zeros(WIDTH)) for m in range(CLASSES)]))


def test_the_similarity_loss_is_equations_2_and_3(images):
    embedded, labels, masks = images
    loss = similarity_loss(embedded, masks, prototypes(embedded, masks))
    assert loss.item() == pytest.approx(fmean(map(plain_similarity, embedded.detach(), labels, strict=True)), abs=1e-5)
    loss.backward()
    assert embedded.grad.isfinite().all() and embedded.grad[0].any() and not embedded.grad[3].any()


@pytest.mark.parametrize("counts", [(6, 6, 6, 6), (6, 2, 0, 1), (0, 3, 0, 0), (0, 0, 0, 0)])
@pytest.mark.parametrize(("k", "temperature"), [(1, 1.0), (3, 0.5), (400, 1.0)])
def test_the_contrastive_loss_is_equations_4_to_6(images, counts, k, temperature):
    embedded, labels, masks = images
    entries = torch.randn(CLASSES, 6, WIDTH, generator=torch.Generator().manual_seed(9))
    entries *= (torch.arange(6) < torch.tensor(counts)[:, None])[..., None]
    stored = {c: list(entries[c, :count]) for c, count in enumerate(counts)}
    expected = [
        plain_contrast(own, stored, k, temperature)
        for own in map(plain_prototypes, embedded.detach(), labels, strict=True)
    ]
    loss = contrastive_loss(prototypes(embedded, masks), entries, k, temperature)
    assert loss.item() == pytest.approx(fmean(expected), abs=1e-5)
    loss.backward()
    assert embedded.grad.isfinite().all()


def test_a_dictionary_drops_its_oldest_and_keeps_a_class_that_images_lack():
    dictionary = Dictionary(2, 3, 1)
    dictionary.add(torch.tensor([[1.0, 7], [2, 0]])[..., None])
    dictionary.add(torch.tensor([[3.0, 0], [4, 0]])[..., None])
    assert dictionary.entries[..., 0].tolist() == [[4, 3, 2], [7, 0, 0]]


def test_only_confident_pixels_count_on_the_target():
    probabilities = torch.tensor([0.02, 0.3, 0.7, 0.95]).repeat_interleave(2).view(1, 1, 1, 8)
    assert class_masks(probabilities, 0.9)[0].tolist() == [[1, 0, 0, 0], [0, 0, 0, 1]]
    assert class_masks(probabilities)[0].tolist() == [[1, 1, 0, 0], [0, 0, 1, 1]]


def test_only_the_source_feeds_the_dictionary_and_the_losses_wait_for_the_warm_up():
    loss = PrototypeLoss(load_recipe("cycle-prototypes").adaptation.prototypes, 1, WIDTH)
    embedded, logits = torch.rand(2, WIDTH, 4, 4), torch.linspace(-9, 9, 8).expand(2, 1, 8, 8)
    assert loss(embedded, logits, is_source=False, done=0.5) > 0 and not loss.dictionary.entries.any()
    assert loss(embedded, logits, is_source=True, done=0.01) == 0
    assert loss.dictionary.entries.any(2).sum(1).tolist() == [2, 2]
