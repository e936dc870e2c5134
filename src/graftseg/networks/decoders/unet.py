"""The default decoder."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from graftseg.networks.backbones.vit import VisionTransformer
from graftseg.networks.contract import Decoder, NetworkSpec
from graftseg.networks.decoders.layers import ConvLayer, doubled, with_background_prior


class UNetDecoder(Decoder):
    """A light U-Net whose bottleneck is the transformer.

    Nothing runs at full size, where a CPU waits on memory: the head predicts 2 x 2 pixels at once. The decoder has
    the plan's `decoder_layers` at 1/8 and at 1/4 of the size.
    """

    encoder = VisionTransformer

    def __init__(self, spec: NetworkSpec, encoder_widths: Sequence[int]) -> None:
        super().__init__()
        widths = spec.recipe.decoder.widths
        channels, layers, token_width = spec.plan.preprocessing.planes, spec.plan.decoder_layers, sum(encoder_widths)
        self.downs = nn.ModuleList(
            [ConvLayer.conv2d(channels, widths[0], 4, 2), *(_stage(a, b, 3, 2) for a, b in pairwise(widths[:-1]))]
        )
        self.bottom = _stage(token_width, widths[-1], 1, 1)
        self.narrows = nn.ModuleList(nn.Conv2d(a, b, 1) for a, b in pairwise(widths[::-1]))
        self.ups = nn.ModuleList(ConvLayer.conv2d(width, width) for width in widths[-2::-1])
        self.further = nn.ModuleList(
            nn.Sequential(*(ConvLayer.conv2d(width, width, residual=True) for _ in range(count)))
            for width, count in zip(widths[-2::-1], (layers - 1, layers - 1, 0), strict=True)
        )
        self.head = with_background_prior(nn.Conv2d(widths[0], 4 * spec.heads, 3, padding=1))

    def forward(self, images: Tensor, maps: Sequence[Tensor]) -> Tensor:
        images, skips = images.contiguous(memory_format=torch.channels_last), []
        for down in self.downs:
            images = down(images)
            skips.append(images)
        x: Tensor = self.bottom(torch.cat(list(maps), 1))
        for narrow, up, further, skip in zip(self.narrows, self.ups, self.further, skips[::-1], strict=True):
            x = further(up(doubled(narrow(x)) + skip))
        return x

    def classify(self, features: Tensor) -> Tensor:
        return F.pixel_shuffle(self.head(features), 2)


def _stage(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        ConvLayer.conv2d(inputs, outputs, kernel, stride), ConvLayer.conv2d(outputs, outputs, residual=True)
    )
