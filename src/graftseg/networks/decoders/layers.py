"""The layers that decoders are built from."""

from typing import Self

from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval

_BACKGROUND_PRIOR = -3.0  # most pixels are background, and starting there saves the first steps


class ConvLayer(nn.Module):
    """Convolution, batch norm and ReLU.

    Batch norm is a constant at prediction, so crops and whole slices are treated alike.
    """

    def __init__(self, conv: nn.Conv2d | nn.Conv3d, residual: bool = False) -> None:
        super().__init__()
        self.conv, self.residual = conv, residual
        self.norm: nn.Module = (nn.BatchNorm2d if isinstance(conv, nn.Conv2d) else nn.BatchNorm3d)(conv.out_channels)

    @classmethod
    def conv2d(cls, inputs: int, outputs: int, kernel: int = 3, stride: int = 1, residual: bool = False) -> Self:
        return cls(nn.Conv2d(inputs, outputs, kernel, stride, (kernel - stride + 1) // 2, bias=False), residual)

    @classmethod
    def conv3d(cls, inputs: int, outputs: int, kernel: int = 3, residual: bool = False) -> Self:
        return cls(nn.Conv3d(inputs, outputs, kernel, padding=kernel // 2, bias=False), residual)

    def forward(self, x: Tensor) -> Tensor:
        y = F.relu(self.norm(self.conv(x)), inplace=True)
        return x + y if self.residual else y

    def fold(self) -> None:
        """Fold the norm into the convolution, for prediction."""
        if isinstance(self.norm, nn.BatchNorm2d | nn.BatchNorm3d):
            self.conv, self.norm = fuse_conv_bn_eval(self.conv, self.norm), nn.Identity()


def with_background_prior(head: nn.Conv2d | nn.Conv3d) -> nn.Module:
    assert head.bias is not None
    nn.init.constant_(head.bias, _BACKGROUND_PRIOR)
    return head


def doubled(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0, mode="bilinear")
