"""The summary of a model that `info` reports."""

from typing import Any

from graftseg.store.folder import Snapshot
from graftseg.store.records import family_hosts, family_parents


def summarise(model: Snapshot) -> dict[str, Any]:
    """Return the families, and each expert's whole record with the size in bytes of its own files."""
    families = {expert.family: model.family(expert.family) for expert in model.experts}
    return {
        "format": model.manifest.format,
        "families": [
            {
                "name": name,
                "experts": [expert.name for expert in family],
                "labels": {str(s.value): s.name for expert in family for s in expert.structures},
                "parents": family_parents(family),
                "hosts": {inner: list(outers) for inner, outers in family_hosts(family).items()},
            }
            for name, family in families.items()
        ],
        "experts": [
            expert.model_dump(mode="json") | {"bytes": sum(each.size for each in (file, *expert.own_files))}
            for file, expert in zip(model.manifest.experts, model.experts, strict=True)
        ],
    }
