"""Decoders: from the backbone's tokens at 1/16 of the input's size to one logit per structure and pixel."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval

_BACKGROUND_PRIOR = -3.0  # most pixels are background, and starting there saves the first steps


class Layer(nn.Module):
    """Convolution, batch norm and ReLU.

    Batch norm, since it is a constant at prediction: crops and whole slices are then treated alike.
    """

    def __init__(self, inputs: int, outputs: int, kernel: int = 3, stride: int = 1, residual: bool = False):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - stride + 1) // 2, bias=False)
        self.norm: nn.BatchNorm2d | nn.Identity = nn.BatchNorm2d(outputs)
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        y = F.relu(self.norm(self.conv(x)), inplace=True)
        return x + y if self.residual else y

    def fold(self) -> None:
        """Fold the norm into the convolution, for prediction."""
        if isinstance(self.norm, nn.BatchNorm2d):
            self.conv, self.norm = fuse_conv_bn_eval(self.conv, self.norm), nn.Identity()


def _stage(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Sequential:
    return nn.Sequential(Layer(inputs, outputs, kernel, stride), Layer(outputs, outputs, residual=True))


def _head(inputs: int, outputs: int, kernel: int) -> nn.Conv2d:
    head = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2)
    assert head.bias is not None
    nn.init.constant_(head.bias, _BACKGROUND_PRIOR)
    return head


class UNetDecoder(nn.Module):
    """A light U-Net whose bottom is the transformer.

    Nothing runs at full size, where a processor waits on memory: the head gives 2 x 2 pixels at once.
    """

    def __init__(self, channels: int, token_width: int, widths: Sequence[int], structures: int) -> None:
        super().__init__()
        self.downs = nn.ModuleList(
            [Layer(channels, widths[0], 4, 2), *(_stage(a, b, 3, 2) for a, b in pairwise(widths[:-1]))]
        )
        self.bottom = _stage(token_width, widths[-1], 1, 1)
        self.narrows = nn.ModuleList(nn.Conv2d(a, b, 1) for a, b in pairwise(widths[::-1]))
        self.ups = nn.ModuleList(Layer(width, width) for width in widths[-2::-1])
        self.head = _head(widths[0], 4 * structures, 3)

    def forward(self, images: Tensor, tokens: Tensor) -> Tensor:
        skips = []
        for down in self.downs:
            images = down(images)
            skips.append(images)
        x = self.bottom(tokens)
        for narrow, up, skip in zip(self.narrows, self.ups, skips[::-1], strict=True):
            x = up(_doubled(narrow(x)) + skip)
        return F.pixel_shuffle(self.head(x), 2)


class SetrDecoder(nn.Module):
    """SETR's progressive upsampling: four times a convolution and a doubling, from the tokens alone."""

    def __init__(self, token_width: int, widths: Sequence[int], structures: int) -> None:
        super().__init__()
        self.ups = nn.ModuleList(Layer(a, b) for a, b in pairwise([token_width, *widths[::-1]]))
        self.head = _head(widths[0], structures, 1)

    def forward(self, images: Tensor, tokens: Tensor) -> Tensor:
        x = self.ups[0](tokens)
        for up in self.ups[1:]:
            x = up(_doubled(x))
        return _doubled(self.head(x))  # a 1 x 1 head and bilinear doubling commute


def _doubled(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0, mode="bilinear")
