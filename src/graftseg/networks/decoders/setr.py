"""The decoder of the experts paper at task level."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from graftseg.networks.backbones.vit import VisionTransformer
from graftseg.networks.contract import Decoder, NetworkSpec
from graftseg.networks.decoders.layers import ConvLayer, doubled, with_background_prior


class SetrDecoder(Decoder):
    """SETR's progressive upsampling: four times a convolution and a doubling, from the last block's tokens alone."""

    encoder = VisionTransformer

    def __init__(self, spec: NetworkSpec, encoder_widths: Sequence[int]) -> None:
        super().__init__()
        widths = spec.recipe.decoder.widths
        self.ups = nn.ModuleList(ConvLayer.conv2d(a, b) for a, b in pairwise([encoder_widths[-1], *widths[::-1]]))
        self.head = with_background_prior(nn.Conv2d(widths[0], spec.heads, 1))

    def forward(self, images: Tensor, maps: Sequence[Tensor]) -> Tensor:
        x: Tensor = self.ups[0](maps[-1])
        for up in self.ups[1:]:
            x = up(doubled(x))
        return x

    def classify(self, features: Tensor) -> Tensor:
        return doubled(self.head(features))  # a 1 x 1 head and bilinear doubling commute
