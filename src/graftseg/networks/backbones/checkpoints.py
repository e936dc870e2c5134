"""Fetching a pretrained backbone, and converting its weights from the hub's names to ours."""

import json
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from graftseg.config.sources import Architecture, ModelSource
from graftseg.networks.backbones.download import cached_folder, folder_of
from graftseg.networks.pretrained import Pretrained
from graftseg.runtime.errors import GraftsegError
from graftseg.runtime.files import regular

_FILES = ("config.json", "model.safetensors")
_ROLES = ("attention_norm", "query", "key", "value", "out", "ffn_norm", "ffn_in", "ffn_out")
_ATTENTION = ("attention.attention.query", "attention.attention.key", "attention.attention.value")
_AFTER_ATTENTION = ("attention.output.dense", "layernorm_after", "intermediate.dense", "output.dense")


@dataclass(frozen=True)
class _Naming:
    """Where one kind of checkpoint keeps each tensor."""

    prefix: str  # present when the backbone was saved inside a larger model
    block: str
    roles: tuple[str, ...]  # in the order of _ROLES
    output_norm: str
    input_norm: str | None = None
    patch: str = "embeddings.patch_embeddings.projection"
    class_token: str = "embeddings.cls_token"
    positions: str = "embeddings.position_embeddings"


_CLIP = _Naming(
    "vision_model.",
    "encoder.layers",
    ("layer_norm1", *(f"self_attn.{n}_proj" for n in ("q", "k", "v", "out")), "layer_norm2", "mlp.fc1", "mlp.fc2"),
    "post_layernorm",
    "pre_layrnorm",
    "embeddings.patch_embedding",
    "embeddings.class_embedding",
    "embeddings.position_embedding.weight",
)
_NAMINGS = {
    "dinov2": _Naming(
        "dinov2.",
        "encoder.layer",
        ("norm1", *_ATTENTION, "attention.output.dense", "norm2", "mlp.fc1", "mlp.fc2"),
        "layernorm",
    ),
    "vit": _Naming(
        "vit.",
        "encoder.layer",
        ("layernorm_before", *_ATTENTION, *_AFTER_ATTENTION),
        "layernorm",
    ),
    "swin": _Naming(
        "swin.",
        "encoder.layers",
        ("layernorm_before", *(f"attention.self.{role}" for role in _ROLES[1:4]), *_AFTER_ATTENTION),
        "layernorm",
        "embeddings.norm",
    ),
    "clip": _CLIP,
    "clip_vision_model": _CLIP,
}


def fetch(source: ModelSource) -> Pretrained:
    """Read a backbone from a folder or from the hub, keeping only the blocks asked for."""
    config_file, weights_file = (folder_of(source, _FILES) / file for file in _FILES)
    try:
        config = json.loads(regular(config_file).read_bytes())
        kind = config["model_type"]
        if kind not in _NAMINGS:
            raise GraftsegError(
                f"{source.name}: a '{kind}' model cannot be a backbone. "
                "Name a DINOv2, ViT, CLIP or Swin model in the recipe."
            )
        with safe_open(regular(weights_file), "pt") as file:
            checkpoint = _Checkpoint(file, _NAMINGS[kind])
            if kind == "swin":
                return _swin(checkpoint, config)
            return _vit(checkpoint, config.get("vision_config", config)).first(source.blocks)
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise GraftsegError(
            f"{source.name}: not a readable backbone ({error}). It needs the config.json and "
            "model.safetensors that transformers saves."
        ) from error


def is_cached(source: ModelSource) -> bool:
    """Tell whether a model from the hub can be read without a download."""
    return cached_folder(source, _FILES) is not None


class _Checkpoint:
    """Collects a file's tensors in `weights`, under our names."""

    def __init__(self, file: Any, naming: _Naming) -> None:
        self._file, self.naming = file, naming
        self._keys = {key.removeprefix(naming.prefix): key for key in file.keys()}  # noqa: SIM118
        patch = self.read(f"{naming.patch}.weight")
        self.width, self.patch_px = len(patch), patch.shape[-1]
        bias = self.read(f"{naming.patch}.bias", torch.zeros(self.width))
        self.weights = {"patch_weight": patch.flatten(1), "patch_bias": bias}
        if naming.input_norm:
            self.take_layer("input_norm", naming.input_norm)

    def read(self, name: str, default: Tensor | None = None) -> Tensor:
        if default is not None and name not in self._keys:
            return default
        tensor: Tensor = self._file.get_tensor(self._keys[name])
        return tensor.float()

    def take_layer(self, ours: str, theirs: str) -> None:
        self.weights |= {f"{ours}.{part}": self.read(f"{theirs}.{part}") for part in ("weight", "bias")}

    def take_block(self, index: int, theirs: str) -> None:
        for role, name in zip(_ROLES, self.naming.roles, strict=True):
            self.take_layer(f"blocks.{index}.{role}", f"{theirs}.{name}")
        for number, gain in enumerate(("attention_gain", "ffn_gain"), 1):
            ones = torch.ones_like(self.weights[f"blocks.{index}.out.bias"])
            self.weights[f"blocks.{index}.{gain}"] = self.read(f"{theirs}.layer_scale{number}.lambda1", ones)

    def pretrained(self, config: dict[str, Any], **shape: Any) -> Pretrained:
        architecture = Architecture(
            width=self.width,
            ffn_width=len(self.weights["blocks.0.ffn_in.bias"]),
            patch_px=self.patch_px,
            eps=config["layer_norm_eps"],
            quick_gelu=config["hidden_act"] == "quick_gelu",
            input_norm=self.naming.input_norm is not None,
            **shape,
        )
        return Pretrained(architecture, self.weights)


def _vit(checkpoint: _Checkpoint, config: dict[str, Any]) -> Pretrained:
    naming, blocks = checkpoint.naming, config["num_hidden_layers"]
    positions = checkpoint.read(naming.positions).reshape(-1, checkpoint.width)
    grid = round((len(positions) - 1) ** 0.5)
    checkpoint.weights["class_token"] = checkpoint.read(naming.class_token).flatten() + positions[0]
    checkpoint.weights["positions"] = positions[1:].reshape(grid, grid, -1).clone()
    checkpoint.take_layer("output_norm", naming.output_norm)
    for index in range(blocks):
        checkpoint.take_block(index, f"{naming.block}.{index}")
    return checkpoint.pretrained(config, blocks=blocks, heads=config["num_attention_heads"], grid=grid)


def _swin(checkpoint: _Checkpoint, config: dict[str, Any]) -> Pretrained:
    stages, heads, weights = config["depths"], config["num_heads"], checkpoint.weights
    doubling = [heads[0] << stage for stage in range(4)]
    if heads != doubling or checkpoint.patch_px != 4 or config.get("use_absolute_embeddings"):
        raise ValueError("a Swin needs four stages, patches of 4 pixels, and no absolute positions")
    layers = [f"{checkpoint.naming.block}.{stage}" for stage in range(len(stages))]
    blocks = [f"{layer}.blocks.{index}" for layer, count in zip(layers, stages, strict=True) for index in range(count)]
    for index, block in enumerate(blocks):
        checkpoint.take_block(index, block)
        table = checkpoint.read(f"{block}.attention.self.relative_position_bias_table")
        weights[f"blocks.{index}.position_bias"] = table
    for stage, layer in enumerate(layers[:-1]):
        checkpoint.take_layer(f"merges.{stage}.norm", f"{layer}.downsample.norm")
        weights[f"merges.{stage}.reduction.weight"] = checkpoint.read(f"{layer}.downsample.reduction.weight")
    return checkpoint.pretrained(config, blocks=len(blocks), heads=heads[0], grid=config["window_size"], stages=stages)
