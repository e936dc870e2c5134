"""The adaptation paper's networks: two generators that share the frozen backbone, and a PatchGAN."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from graftseg.networks.contract import NetworkSpec
from graftseg.networks.decoders.layers import ConvLayer
from graftseg.networks.segmenter import Segmenter

_PATCH_WIDTHS = (32, 64, 128)


class Generated(NamedTuple):
    """The paper's x, y and z for one batch, and the decoder's `features`, from which all three are made."""

    translated: Tensor
    logits: Tensor
    embedded: Tensor
    features: Tensor


class Translator(nn.Module):
    """Turns features into the image in the other modality. Skips bring in the input at half and at full size."""

    def __init__(self, planes: int, width: int) -> None:
        super().__init__()
        self.skip = ConvLayer.conv2d(planes, width, 4, 2)
        self.layers = nn.Sequential(
            ConvLayer.conv2d(2 * width, width, 1), ConvLayer.conv2d(width, width, residual=True)
        )
        self.out = nn.Conv2d(width, 4 * planes, 3, padding=1)
        for weight in self.out.parameters():  # it starts by changing nothing
            nn.init.zeros_(weight)

    def forward(self, images: Tensor, features: Tensor) -> Tensor:
        skipped = self.skip(images.contiguous(memory_format=torch.channels_last))
        return images + F.pixel_shuffle(self.out(self.layers(torch.cat([features, skipped], 1))), 2)


class Generator(Segmenter):
    """G_S or G_T (Fig. 3): an encoder with a segmentation head, a projection head and a translator."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        width = spec.recipe.decoder.widths[0]
        self.translator = Translator(spec.plan.preprocessing.planes, width)
        self.projector = nn.Conv2d(width, width, 3, padding=1)

    def generate(self, images: Tensor, coordinates: Tensor) -> Generated:
        logits, features = Segmenter.logits_and_features(self, images, coordinates)
        return Generated(self.translator(images, features).float(), logits, self.projector(features).float(), features)


class Cycle(Generator):
    """G_T, which holds G_S as its `source`. Later experts treat it as any other network, with extra weights."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        self.source = Generator(spec)

    def copy_to_source(self) -> None:
        """Start G_S as a copy of G_T."""
        self.source.load(
            {name: weight for name, weight in self.own_weights().items() if not name.startswith("source.")}
        )

    def logits_and_features(self, images: Tensor, coordinates: Tensor) -> tuple[Tensor, Tensor]:
        """Average G_T's probabilities for a target image with G_S's for its translation, and return them as logits."""
        direct, features = super().logits_and_features(images, coordinates)
        translated = self.source(self.translator(images, features), coordinates)
        return torch.lerp(direct.sigmoid(), translated.sigmoid(), 0.5).logit(1e-6), features


def patch_discriminator(channels: int) -> nn.Module:
    """Build a PatchGAN, which maps (batch, channels, H, W) to a score (batch, 1, H / 8, W / 8) per 38-pixel patch."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((channels, *_PATCH_WIDTHS)):
        norm = [nn.GroupNorm(outputs, outputs, affine=False)] if layers else []
        layers += [nn.Conv2d(inputs, outputs, 4, 2, 1), *norm, nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Conv2d(_PATCH_WIDTHS[-1], 1, 3, padding=1))
