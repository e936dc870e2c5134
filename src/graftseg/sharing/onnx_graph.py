"""An expert's merged network as an ONNX graph, for any batch and any size of image."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from graftseg.errors import GraftsegError
from graftseg.inference.sweep.tiling import MARGIN_TOKENS, TILE_TOKENS
from graftseg.networks.segmenter import STRIDE, Segmenter
from graftseg.sharing.onnx_steps import WEIGHTS_KEY
from graftseg.sharing.vetting import trial
from graftseg.store.folder import Snapshot
from graftseg.store.plan import View
from graftseg.store.records import Expert

_OPSET = 18


class _Tile(nn.Module):
    """Images (batch, planes, H, W) and their places (H / 16, W / 16, 2) to logits (batch, heads, H, W)."""

    def __init__(self, network: Segmenter, view: View) -> None:
        super().__init__()
        self.network = network
        self.run = network.in_a_row if view.sharing_mm else network.forward

    def forward(self, images: Tensor, places: Tensor) -> Tensor:
        return self.run(images, places.expand(images.shape[0], -1, -1, -1))


class _Tiled(nn.Module):
    """`tiled_logits` in TorchScript, which keeps the loops that tracing would unroll for one size of image."""

    def __init__(self, tile: nn.Module) -> None:
        super().__init__()
        self.tile, self.stride, self.most, self.margin = tile, STRIDE, TILE_TOKENS, MARGIN_TOKENS

    def forward(self, images: Tensor, places: Tensor) -> Tensor:
        px, rows, columns = self.stride, places.shape[0], places.shape[1]
        strips: list[Tensor] = []
        for row in range(self._count(rows)):
            top, bottom, first_row, kept_rows = self._span(rows, row)
            tiles: list[Tensor] = []
            for column in range(self._count(columns)):
                left, right, first_column, kept_columns = self._span(columns, column)
                shown = images[:, :, top * px : bottom * px, left * px : right * px]
                logits = self.tile(shown, places[top:bottom, left:right])
                logits = logits.narrow(2, first_row * px, kept_rows * px)
                tiles.append(logits.narrow(3, first_column * px, kept_columns * px))
            strips.append(torch.cat(tiles, 3))
        return torch.cat(strips, 2)

    def _count(self, length: int) -> int:
        step = self.most - 2 * self.margin
        return 1 if length <= self.most else (length + step - 1) // step

    def _span(self, length: int, index: int) -> tuple[int, int, int, int]:
        """Where a tile starts and stops, and the start and length of the part of it that is kept."""
        count = self._count(length)
        start, stop = length * index // count, length * (index + 1) // count
        first = max(start - self.margin, 0)
        return first, min(stop + self.margin, length), start - first, stop - start


class _Chances(nn.Module):
    """Images (batch, planes, H, W) and their box to chances (batch, heads, H, W), averaged over the mirrorings.

    The box (4,) is their top, left, bottom and right, as shares of the whole slice.
    """

    def __init__(self, tiled: nn.Module, view: View) -> None:
        super().__init__()
        self.tiled, self.flips = tiled, view.flips

    def forward(self, images: Tensor, box: Tensor) -> Tensor:
        counts = (side // STRIDE for side in images.shape[2:])
        y, x = (box[i] + (box[i + 2] - box[i]) * (torch.arange(n) + 0.5) / n for i, n in enumerate(counts))
        places = torch.stack(torch.meshgrid(y, x, indexing="ij")[::-1], -1) * 2 - 1
        shown = torch.cat([_flipped(images, axes) for axes in self.flips])
        logits = self.tiled(shown, places).unflatten(0, (len(self.flips), -1))
        return torch.stack([_flipped(logits[i], axes) for i, axes in enumerate(self.flips)]).mean(0).sigmoid()


def _flipped(images: Tensor, axes: Sequence[int]) -> Tensor:
    return images.flip([axis % 4 for axis in axes]) if axes else images


class _Traceable(TorchFunctionMode):
    """Rewrites what the exporter cannot take: traced sizes in `unflatten` and `layer_norm`, and `movedim(-1)`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func in (Tensor.unflatten, torch.unflatten):
            tensor, axis, sizes = args
            return tensor.reshape(*tensor.shape[:axis], *sizes, *tensor.shape[axis:][1:])
        if func is Tensor.movedim:
            args = args[0], *(axis % args[0].ndim for axis in args[1:])
        if func is F.layer_norm:
            args = args[0], [int(width) for width in args[1]]
        return func(*args, **kwargs or {})


def check_exportable(expert: Expert) -> None:
    if expert.recipe.gate or expert.recipe.draws_slabs:
        cause = "a gate, which keeps its updates from being merged" if expert.recipe.gate else "a Swin backbone"
        raise GraftsegError(
            f"'{expert.name}' cannot be exported to ONNX, since its recipe '{expert.recipe.name}' has {cause}. "
            "Export it with --format graft, or learn it with the default recipe."
        )
    if not find_spec("onnx"):
        raise GraftsegError("--format onnx needs the package onnx. Install it with: pip install onnx")


def graph(expert: Expert, model: Snapshot) -> bytes:
    import onnx

    view, written = expert.plan.view, io.BytesIO()
    example = torch.zeros(3, view.channels * len(view.context_mm), 2 * STRIDE, 3 * STRIDE), torch.tensor([0.0, 0, 1, 1])
    with trial(model) as library:
        tile = _Tile(library.network(expert), view).eval()
        with warnings.catch_warnings(action="ignore"), _Traceable():
            traced = torch.jit.trace(tile, (example[0], torch.zeros(2, 3, 2)), check_trace=False)
            chances = _Chances(torch.jit.script(_Tiled(traced)), view).eval()
            torch.onnx.export(
                torch.jit.trace(chances, example, check_trace=False),  # the exporter's own trace cannot call a script
                example,
                written,  # type: ignore[arg-type]
                input_names=["images", "box"],
                output_names=["chances"],
                dynamic_axes={name: {0: "batch", 2: "height", 3: "width"} for name in ("images", "chances")},
                opset_version=_OPSET,
                dynamo=False,  # tracing is over ten times as fast, and writes no source paths into the graph
            )
    exported = onnx.load_model_from_string(written.getvalue())
    onnx.helper.set_model_props(exported, {WEIGHTS_KEY: expert.weights.sha256})
    return bytes(exported.SerializeToString())


def graph_weights(path: Path) -> str | None:
    """The checksum of the weights that a graph was exported from. None for any other file."""
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    try:
        entries = onnx.load_model_from_string(path.read_bytes()).metadata_props
    except DecodeError:
        return None
    return next((entry.value for entry in entries if entry.key == WEIGHTS_KEY), None)
