"""An expert's merged network as an ONNX graph, for any batch and any size of image."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from graftseg.config.prediction import Inference
from graftseg.networks.contract import STRIDE
from graftseg.networks.decoders import input_shape
from graftseg.networks.segmenter import Segmenter
from graftseg.runtime.errors import GraftsegError
from graftseg.sharing.onnx.steps import WEIGHTS_KEY
from graftseg.sharing.validation import cpu_cache
from graftseg.store.folder import Snapshot
from graftseg.store.records import Expert

if TYPE_CHECKING:
    from onnx import FunctionProto, ModelProto

_OPSET = 18
_DOMAIN = "graftseg"


class _Tile(nn.Module):
    """Maps images (batch, planes, H, W) and patch coordinates (H / 16, W / 16, 2) to logits (batch, heads, H, W)."""

    def __init__(self, network: Segmenter, inference: Inference) -> None:
        super().__init__()
        self.network = network
        self.run = network.forward_shared if inference.sharing_mm else network.forward

    def forward(self, images: Tensor, coordinates: Tensor) -> Tensor:
        return self.run(images, coordinates.expand(images.shape[0], -1, -1, -1))


class _Probabilities(nn.Module):
    """Maps images (batch, planes, H, W) and their box to probabilities (batch, heads, H, W), with test-time mirroring.

    The box (4,) holds the images' top, left, bottom and right, as shares of the whole slice.
    """

    def __init__(self, inference: Inference, heads: int) -> None:
        super().__init__()
        self.flips, self.heads = inference.flips, heads

    def forward(self, images: Tensor, box: Tensor) -> Tensor:
        counts = (side // STRIDE for side in images.shape[2:])
        y, x = (box[i] + (box[i + 2] - box[i]) * (torch.arange(n) + 0.5) / n for i, n in enumerate(counts))
        coordinates = torch.stack(torch.meshgrid(y, x, indexing="ij")[::-1], -1) * 2 - 1
        mirrored = torch.cat([_flipped(images, axes) for axes in self.flips])
        shape = mirrored.shape[0], self.heads, *mirrored.shape[2:]
        logits = torch.onnx.ops.symbolic(
            f"{_DOMAIN}::tiled", (mirrored, coordinates), dtype=mirrored.dtype, shape=shape, version=1
        )
        logits = logits.unflatten(0, (len(self.flips), -1))
        return torch.stack([_flipped(logits[i], axes) for i, axes in enumerate(self.flips)]).mean(0).sigmoid()


def _flipped(images: Tensor, axes: Sequence[int]) -> Tensor:
    return images.flip([axis % 4 for axis in axes]) if axes else images


def check_exportable(expert: Expert) -> None:
    if expert.recipe.gate or input_shape(expert.recipe).is_slab:
        cause = "a gate, which keeps its updates from being merged" if expert.recipe.gate else "a Swin backbone"
        raise GraftsegError(
            f"'{expert.name}' cannot be exported to ONNX, since its recipe '{expert.recipe.name}' has {cause}. "
            "Export it with --format graft, or learn it with the default recipe."
        )
    if not find_spec("onnxscript"):
        raise GraftsegError("--format onnx needs the package onnxscript. Install it with: pip install onnxscript")


def graph(expert: Expert, model: Snapshot) -> bytes:
    """Return the serialised ONNX model. Its metadata holds the checksum of the expert's weights."""
    import onnx.inliner

    from graftseg.sharing.onnx.tiling import span, tile_count, tiled

    inference, free_axes = expert.plan.inference, (0, 2, 3)
    images = torch.zeros(5, expert.plan.preprocessing.planes, 3 * STRIDE, 4 * STRIDE), free_axes
    with cpu_cache(model) as cache:
        tile = _Tile(cache.network(expert), inference)
        network = _exported(tile, images=images, coordinates=(torch.zeros(3, 4, 2), (0, 1)))
    box = torch.tensor([0.0, 0, 1, 1]), ()
    whole = _exported(_Probabilities(inference, len(expert.heads)), images=images, box=box)
    whole.functions.extend(each.to_function_proto() for each in (tiled, span, tile_count))
    whole.functions.append(_as_function(network, "tile"))
    whole = onnx.inliner.inline_local_functions(whole)
    whole.ClearField("opset_import")
    whole.opset_import.append(onnx.helper.make_opsetid("", _OPSET))
    for value in (whole.graph.input[0], whole.graph.output[0]):
        for axis, name in zip(free_axes, ("batch", "height", "width"), strict=True):
            value.type.tensor_type.shape.dim[axis].dim_param = name
    onnx.helper.set_model_props(whole, {WEIGHTS_KEY: expert.weights.sha256})
    return bytes(whole.SerializeToString())


def _exported(module: nn.Module, **inputs: tuple[Tensor, Sequence[int]]) -> ModelProto:
    """Export a module with torch. Each of the `inputs` is an example tensor, and the axes whose length may vary."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    program = torch.onnx.export(
        module.eval(),
        tuple(example for example, _ in inputs.values()),
        input_names=list(inputs),
        output_names=["chances"],
        dynamic_shapes=[dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for _, axes in inputs.values()],
        opset_version=_OPSET,
        verbose=False,
    )
    assert program
    ClearMetadataAndDocStringPass()(program.model)  # the exporter notes the path of each line of source
    return program.model_proto


def _as_function(model: ModelProto, name: str) -> FunctionProto:
    from onnx import helper

    body = model.graph
    constants = [helper.make_node("Constant", [], [each.name], value=each) for each in body.initializer]
    inputs, outputs = ([value.name for value in values] for values in (body.input, body.output))
    return helper.make_function(_DOMAIN, name, inputs, outputs, [*constants, *body.node], model.opset_import)


def graph_weights(path: Path) -> str | None:
    """Return the checksum of the weights that a graph was exported from, or None for any other file."""
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    try:
        entries = onnx.load_model_from_string(path.read_bytes()).metadata_props
    except DecodeError:
        return None
    return next((entry.value for entry in entries if entry.key == WEIGHTS_KEY), None)
