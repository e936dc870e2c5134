"""Fetching a pretrained backbone, and converting its weights from the hub's names to ours."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from graftseg.errors import GraftsegError
from graftseg.networks.vit import Pretrained
from graftseg.recipes import Architecture, Source

_ROLES = ("attention_norm", "query", "key", "value", "out", "ffn_norm", "ffn_in", "ffn_out")
_ATTENTION = ("attention.attention.query", "attention.attention.key", "attention.attention.value")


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
        (
            "layernorm_before",
            *_ATTENTION,
            "attention.output.dense",
            "layernorm_after",
            "intermediate.dense",
            "output.dense",
        ),
        "layernorm",
    ),
    "clip": _CLIP,
    "clip_vision_model": _CLIP,
}


def fetch(source: Source) -> Pretrained:
    """Read a backbone from a folder or from the hub, keeping only the blocks asked for."""
    config_file, weights_file = _locate(source, "config.json"), _locate(source, "model.safetensors")
    try:
        config = json.loads(config_file.read_bytes())
        if config["model_type"] not in _NAMINGS:
            raise GraftsegError(
                f"{source.name}: a '{config['model_type']}' model cannot be a backbone. "
                "Name a DINOv2, ViT or CLIP model in the recipe."
            )
        with safe_open(weights_file, "pt") as file:
            whole = _convert(file, _NAMINGS[config["model_type"]], config.get("vision_config", config))
        return whole.first(source.blocks)
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise GraftsegError(
            f"{source.name}: not a readable backbone ({error}). It needs the config.json and "
            "model.safetensors that transformers saves."
        ) from error


def _locate(source: Source, file: str) -> Path:
    if source.revision is None:
        return Path(source.name) / file
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(source.name, file, revision=source.revision)
    if isinstance(cached, str):
        return Path(cached)
    try:
        return Path(hf_hub_download(source.name, file, revision=source.revision))
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        raise GraftsegError(
            f"{source.name}: could not download {file} from the Hugging Face hub ({type(error).__name__}). "
            "Check the connection, or use a recipe that names a folder or another model in its "
            "[backbone] or [router] table (see docs/recipes.md)."
        ) from error


def _convert(file: Any, naming: _Naming, config: dict[str, Any]) -> Pretrained:
    stored = {key.removeprefix(naming.prefix): key for key in file.keys()}  # noqa: SIM118

    def read(name: str, default: Tensor | None = None) -> Tensor:
        if default is not None and name not in stored:
            return default.clone()
        tensor: Tensor = file.get_tensor(stored[name])
        return tensor.float()

    patch = read(f"{naming.patch}.weight")
    width = len(patch)
    positions = read(naming.positions).reshape(-1, width)
    grid = round((len(positions) - 1) ** 0.5)
    weights = {
        "patch_weight": patch.flatten(1),
        "patch_bias": read(f"{naming.patch}.bias", torch.zeros(width)),
        "class_token": read(naming.class_token).flatten() + positions[0],
        "positions": positions[1:].reshape(grid, grid, width).clone(),
    }
    modules = {"output_norm": naming.output_norm}
    if naming.input_norm:
        modules["input_norm"] = naming.input_norm
    blocks = config["num_hidden_layers"]
    for index in range(blocks):
        ours, theirs = f"blocks.{index}", f"{naming.block}.{index}"
        modules |= {f"{ours}.{a}": f"{theirs}.{b}" for a, b in zip(_ROLES, naming.roles, strict=True)}
        for number, gain in enumerate(("attention_gain", "ffn_gain"), 1):
            weights[f"{ours}.{gain}"] = read(f"{theirs}.layer_scale{number}.lambda1", torch.ones(width))
    for ours, theirs in modules.items():
        weights |= {f"{ours}.{part}": read(f"{theirs}.{part}") for part in ("weight", "bias")}
    architecture = Architecture(
        blocks=blocks,
        width=width,
        ffn_width=len(weights["blocks.0.ffn_in.bias"]),
        heads=config["num_attention_heads"],
        patch_px=patch.shape[-1],
        grid=grid,
        eps=config["layer_norm_eps"],
        quick_gelu=config["hidden_act"] == "quick_gelu",
        input_norm=naming.input_norm is not None,
    )
    return Pretrained(architecture, weights)
