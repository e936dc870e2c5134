"""Decoders: from the input and the backbone's maps of it to features, with half of its rows and columns.

`classify` turns those into one logit per structure and pixel.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval

_BACKGROUND_PRIOR = -3.0  # most pixels are background, and starting there saves the first steps


class Layer(nn.Module):
    """Convolution, batch norm and ReLU.

    Batch norm, since it is a constant at prediction: crops and whole slices are then treated alike.
    """

    def __init__(self, conv: nn.Conv2d | nn.Conv3d, residual: bool = False) -> None:
        super().__init__()
        self.conv, self.residual = conv, residual
        self.norm: nn.Module = (nn.BatchNorm2d if isinstance(conv, nn.Conv2d) else nn.BatchNorm3d)(conv.out_channels)

    @classmethod
    def flat(cls, inputs: int, outputs: int, kernel: int = 3, stride: int = 1, residual: bool = False) -> Self:
        return cls(nn.Conv2d(inputs, outputs, kernel, stride, (kernel - stride + 1) // 2, bias=False), residual)

    @classmethod
    def solid(cls, inputs: int, outputs: int, kernel: int = 3, residual: bool = False) -> Self:
        return cls(nn.Conv3d(inputs, outputs, kernel, padding=kernel // 2, bias=False), residual)

    def forward(self, x: Tensor) -> Tensor:
        y = F.relu(self.norm(self.conv(x)), inplace=True)
        return x + y if self.residual else y

    def fold(self) -> None:
        """Fold the norm into the convolution, for prediction."""
        if isinstance(self.norm, nn.BatchNorm2d | nn.BatchNorm3d):
            self.conv, self.norm = fuse_conv_bn_eval(self.conv, self.norm), nn.Identity()


def _stage(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Sequential:
    return nn.Sequential(Layer.flat(inputs, outputs, kernel, stride), Layer.flat(outputs, outputs, residual=True))


def _head(head: nn.Conv2d | nn.Conv3d) -> nn.Module:
    assert head.bias is not None
    nn.init.constant_(head.bias, _BACKGROUND_PRIOR)
    return head


class UNetDecoder(nn.Module):
    """A light U-Net whose bottom is the transformer.

    Nothing runs at full size, where a processor waits on memory: the head gives 2 x 2 pixels at once.
    On the way up there are `layers` layers at 1/8 and at 1/4 of the size.
    """

    def __init__(self, channels: int, token_width: int, widths: Sequence[int], structures: int, layers: int) -> None:
        super().__init__()
        self.downs = nn.ModuleList(
            [Layer.flat(channels, widths[0], 4, 2), *(_stage(a, b, 3, 2) for a, b in pairwise(widths[:-1]))]
        )
        self.bottom = _stage(token_width, widths[-1], 1, 1)
        self.narrows = nn.ModuleList(nn.Conv2d(a, b, 1) for a, b in pairwise(widths[::-1]))
        self.ups = nn.ModuleList(Layer.flat(width, width) for width in widths[-2::-1])
        self.further = nn.ModuleList(
            nn.Sequential(*(Layer.flat(width, width, residual=True) for _ in range(count)))
            for width, count in zip(widths[-2::-1], (layers - 1, layers - 1, 0), strict=True)
        )
        self.head = _head(nn.Conv2d(widths[0], 4 * structures, 3, padding=1))

    def forward(self, images: Tensor, maps: Sequence[Tensor]) -> Tensor:
        images, skips = images.contiguous(memory_format=torch.channels_last), []
        for down in self.downs:
            images = down(images)
            skips.append(images)
        x: Tensor = self.bottom(maps[0])
        for narrow, up, further, skip in zip(self.narrows, self.ups, self.further, skips[::-1], strict=True):
            x = further(up(_doubled(narrow(x)) + skip))
        return x

    def classify(self, features: Tensor) -> Tensor:
        return F.pixel_shuffle(self.head(features), 2)


class SetrDecoder(nn.Module):
    """SETR's progressive upsampling: four times a convolution and a doubling, from the tokens alone."""

    def __init__(self, token_width: int, widths: Sequence[int], structures: int) -> None:
        super().__init__()
        self.ups = nn.ModuleList(Layer.flat(a, b) for a, b in pairwise([token_width, *widths[::-1]]))
        self.head = _head(nn.Conv2d(widths[0], structures, 1))

    def forward(self, images: Tensor, maps: Sequence[Tensor]) -> Tensor:
        x: Tensor = self.ups[0](maps[0])
        for up in self.ups[1:]:
            x = up(_doubled(x))
        return x

    def classify(self, features: Tensor) -> Tensor:
        return _doubled(self.head(features))  # a 1 x 1 head and bilinear doubling commute


class UnetrDecoder(nn.Module):
    """Swin UNETR's: from the last stage up, a transposed convolution, the stage's skip, and a residual block.

    The last skip is from the input itself, with every slice and half of its rows and columns.

    On a CPU it runs in fp32. For some shapes, the bf16 kernel of a 3D convolution there gives weight gradients
    that are huge or not finite.
    """

    def __init__(self, channels: int, token_widths: Sequence[int], widths: Sequence[int], structures: int) -> None:
        super().__init__()
        self.stem = Layer(nn.Conv3d(channels, widths[0], (3, 4, 4), (1, 2, 2), 1, bias=False))
        self.skips = nn.ModuleList(Layer.solid(a, b, 1) for a, b in zip(token_widths, widths[1:], strict=False))
        self.bottom = nn.Conv3d(token_widths[-1], widths[-1], 1)
        self.ups = nn.ModuleList(nn.ConvTranspose3d(a, b, 2, 2) for a, b in pairwise([widths[-1], *widths[::-1]]))
        self.blocks = nn.ModuleList(
            nn.Sequential(Layer.solid(2 * width, width), Layer.solid(width, width, residual=True))
            for width in widths[::-1]
        )
        self.head = _head(nn.Conv3d(widths[0], 4 * structures, (1, 3, 3), padding=(0, 1, 1)))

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


def _doubled(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0, mode="bilinear")
