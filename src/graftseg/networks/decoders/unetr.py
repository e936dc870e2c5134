"""The 3D decoder of the experts paper at class level."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from graftseg.networks.backbones.swin import SwinTransformer
from graftseg.networks.contract import Decoder, InputShape, NetworkSpec
from graftseg.networks.decoders.layers import ConvLayer, with_background_prior


class UnetrDecoder(Decoder):
    """Swin UNETR's decoder. Each level has a transposed convolution, a skip connection and a residual block.

    The last skip is from the input itself, with every slice and half of its rows and columns. On a CPU it runs in
    fp32, since for some shapes the bf16 kernel of a 3D convolution gives weight gradients that are huge or not
    finite.
    """

    encoder = SwinTransformer
    input_shape = InputShape(slab_slices=32)

    def __init__(self, spec: NetworkSpec, encoder_widths: Sequence[int]) -> None:
        super().__init__()
        widths = spec.recipe.decoder.widths
        channels = spec.plan.preprocessing.channels
        self.stem = ConvLayer(nn.Conv3d(channels, widths[0], (3, 4, 4), (1, 2, 2), 1, bias=False))
        self.skips = nn.ModuleList(ConvLayer.conv3d(a, b, 1) for a, b in zip(encoder_widths, widths[1:], strict=False))
        self.bottom = nn.Conv3d(encoder_widths[-1], widths[-1], 1)
        self.ups = nn.ModuleList(nn.ConvTranspose3d(a, b, 2, 2) for a, b in pairwise([widths[-1], *widths[::-1]]))
        self.blocks = nn.ModuleList(
            nn.Sequential(ConvLayer.conv3d(2 * width, width), ConvLayer.conv3d(width, width, residual=True))
            for width in widths[::-1]
        )
        self.head = with_background_prior(nn.Conv3d(widths[0], 4 * spec.heads, (1, 3, 3), padding=(0, 1, 1)))

    def forward(self, images: Tensor, maps: Sequence[Tensor]) -> Tensor:
        images, *maps = (each.float() if each.is_cpu else each for each in (images, *maps))
        volumes = images.unflatten(1, (self.stem.conv.in_channels, -1)).contiguous(memory_format=torch.channels_last_3d)
        with torch.autocast("cpu", enabled=False):
            skips = [self.stem(volumes), *(layer(tokens) for layer, tokens in zip(self.skips, maps, strict=False))]
            x = F.gelu(self.bottom(maps[-1]))
            for up, block, skip in zip(self.ups, self.blocks, skips[::-1], strict=True):
                depth, height, width = skip.shape[2:]  # odd sides were rounded up on the way down
                x = block(torch.cat([up(x)[..., :depth, :height, :width], skip], 1))
        return x

    def classify(self, features: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return F.pixel_shuffle(self.head(features).transpose(1, 2), 2).transpose(1, 2)
