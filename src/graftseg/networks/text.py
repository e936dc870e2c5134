"""The gate's text: a sentence that lists an expert's structures, as one vector from a pretrained encoder."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from graftseg.config.recipe import Source
from graftseg.runtime.errors import GraftsegError


def describe(names: Sequence[str]) -> str:
    labels = "; ".join(f"{number}. {name.replace('_', ' ')}" for number, name in enumerate(("background", *names)))
    return f"A medical image segmentation data set with these labels: {labels}."


@torch.no_grad()
def embed(text: str, source: Source) -> Tensor:
    """A unit vector. Text longer than the encoder takes (77 tokens for CLIP) is encoded in parts, and pooled."""
    tokenizer, encoder = _load(source)
    is_clip = encoder.config.model_type == "clip"
    limit = min(tokenizer.model_max_length, encoder.config.get_text_config().max_position_embeddings)
    vectors = []
    for ids in tokenizer(text, truncation=True, max_length=limit, return_overflowing_tokens=True)["input_ids"]:
        tokens = torch.tensor([ids])
        if is_clip:
            vector = encoder.text_projection(encoder.text_model(tokens).pooler_output[0])
        else:
            vector = encoder(tokens).last_hidden_state[0].mean(0)
        vectors.append(len(ids) * F.normalize(vector.float(), dim=0))
    return F.normalize(torch.stack(vectors).sum(0), dim=0)


def _load(source: Source) -> tuple[Any, Any]:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    try:
        import transformers
    except ImportError as error:
        raise GraftsegError("A recipe with a [gate] needs a text encoder: pip install transformers") from error
    from huggingface_hub import try_to_load_from_cache

    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    files = ("model.safetensors", "tokenizer_config.json") if source.revision else ()
    cached = [try_to_load_from_cache(source.name, file, revision=source.revision) for file in files]
    # As a folder, since for a hub name transformers may go online even when told to use local files only.
    is_cached = cached and all(isinstance(path, str) for path in cached)
    place = str(Path(str(cached[0])).parent) if is_cached else source.name
    options: dict[str, Any] = {"revision": source.revision, "trust_remote_code": False}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(place, **options)
        return tokenizer, transformers.AutoModel.from_pretrained(place, use_safetensors=True, **options)
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        raise GraftsegError(
            f"{source.name}: could not load this text encoder ({type(error).__name__}). Check the connection, or "
            "use a recipe that names a folder or another model in its [gate] table (see docs/recipes.md)."
        ) from error
