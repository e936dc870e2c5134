"""Fetching a pretrained model's files from the Hugging Face hub. This is the only use of the network."""

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from graftseg.config.sources import ModelSource
from graftseg.runtime.errors import GraftsegError

_DOWNLOAD = """
import contextlib, sys, huggingface_hub.errors
name, revision, optional, *files = sys.argv[1:]
for file in [*files[:-1], *optional.split(), files[-1]]:
    with contextlib.suppress(*[huggingface_hub.errors.EntryNotFoundError] * (file not in files)):
        huggingface_hub.hf_hub_download(name, file, revision=revision)
"""


def cached_folder(source: ModelSource, files: Sequence[str]) -> Path | None:
    """Return the folder in the hub's cache that has these files of a model, if there is one."""
    from huggingface_hub import try_to_load_from_cache

    found = [try_to_load_from_cache(source.name, file, revision=source.revision) for file in files]
    return Path(str(found[0])).parent if all(isinstance(path, str) for path in found) else None


def folder_of(source: ModelSource, files: Sequence[str], optional: Sequence[str] = ()) -> Path:
    """Return a folder with a model's `files`: the user's own, or one in the hub's cache, downloaded if need be."""
    if source.revision is None:
        return Path(source.name)
    if cached := cached_folder(source, files):
        return cached
    from huggingface_hub.constants import HF_HUB_CACHE

    # Only an environment variable turns the client's telemetry off, so the client gets a process of its own.
    command = [sys.executable, "-P", "-c", _DOWNLOAD, source.name, source.revision, " ".join(optional), *files]
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_CACHE": HF_HUB_CACHE}
    ended = subprocess.run(command, env=environment, capture_output=True)
    if cached := cached_folder(source, files):
        return cached
    errors = re.findall(r"^[\w.]*?(\w+Error)\b", ended.stderr.decode(errors="replace"), re.MULTILINE)
    raise GraftsegError(
        f"{source.name}: could not download {' and '.join(files)} from the Hugging Face hub "
        f"({errors[-1] if errors else 'not found'}). Check the connection, or use a recipe that names a folder or "
        "another model in its [backbone], [router] or [gate] table (see docs/recipes.md)."
    )
