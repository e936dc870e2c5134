"""The gate's text: a sentence that lists an expert's structures, encoded by a pretrained model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from graftseg.config.sources import ModelSource
from graftseg.networks.backbones.download import folder_of
from graftseg.runtime.errors import GraftsegError

_TOKENIZER_FILES = (
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json", "vocab.txt", "vocab.json", "merges.txt"),
    *("spiece.model", "sentencepiece.bpe.model"),
)


def describe(names: Sequence[str]) -> str:
    labels = "; ".join(f"{number}. {name.replace('_', ' ')}" for number, name in enumerate(("background", *names)))
    return f"A medical image segmentation data set with these labels: {labels}."


@torch.no_grad()
def embed(text: str, source: ModelSource) -> Tensor:
    """Encode text as a unit vector. Text that is too long (77 tokens for CLIP) is encoded in parts, and pooled."""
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


def _load(source: ModelSource) -> tuple[Any, Any]:
    try:
        import transformers
    except ImportError as error:
        raise GraftsegError("A recipe with a [gate] needs a text encoder: pip install transformers") from error

    # Given a hub name in place of a folder, transformers may go online even when told to use local files only.
    folder = folder_of(source, ("config.json", "tokenizer_config.json", "model.safetensors"), _TOKENIZER_FILES)
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return tokenizer, transformers.AutoModel.from_pretrained(folder, use_safetensors=True, trust_remote_code=False)
    except Exception as error:  # transformers raises errors of many kinds for files that it cannot read
        raise GraftsegError(
            f"{source.name}: could not load this text encoder ({type(error).__name__}). "
            "Use a recipe that names another folder or model in its [gate] table (see docs/recipes.md)."
        ) from error
