"""`export` writes one expert to a file, for another model or for ONNX Runtime."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from graftseg.runtime.errors import GraftsegError
from graftseg.runtime.files import is_replaceable, write_atomically
from graftseg.sharing.card import card
from graftseg.sharing.graft import exported_weights, pack
from graftseg.sharing.lineage import with_dependencies
from graftseg.store.folder import Snapshot
from graftseg.store.records import Expert


def export(model: Snapshot, name: str, out: Path, form: str = "graft", licence: str | None = None) -> dict[str, Any]:
    """Write the expert to `out`, and return its card. Its key "files" has the size in bytes of each written file."""
    if form not in ("graft", "onnx"):
        raise GraftsegError(f"--format is '{form}'. Choose graft or onnx.")
    if form == "graft" and out.suffix.lower() == ".onnx":
        raise GraftsegError(f"{out}: add --format onnx or, for a file to import, end the name in .graft.")
    if out.is_dir() or out.resolve().is_relative_to(model.folder.resolve()):
        raise GraftsegError(f"{out}: a folder, or inside the model. Name a file elsewhere with --out.")
    experts = _licensed(with_dependencies(model.expert(name), model.experts), licence)
    expert, described = experts[-1], card(*experts)
    if form == "graft":
        _refuse_overwriting(out, expert, exported_weights)
        files = {out: pack(experts, model)}
    else:
        from graftseg.sharing.onnx.graph import check_exportable, graph, graph_weights
        from graftseg.sharing.onnx.steps import described_weights, steps

        steps_file = out.with_name(f"{out.name}.json")
        check_exportable(expert)
        _refuse_overwriting(out, expert, graph_weights)
        _refuse_overwriting(steps_file, expert, described_weights)
        files = {
            out: graph(model.expert(name), model),
            steps_file: json.dumps(steps(expert) | {"card": described}, indent=1).encode(),
        }
    for path, content in files.items():
        write_atomically(content, path)
    return described | {"files": {str(path): len(content) for path, content in files.items()}}


def _refuse_overwriting(path: Path, expert: Expert, weights_in: Callable[[Path], object]) -> None:
    """Allow only an earlier export of the same weights to be replaced. Two hospitals may each have a 'heart'."""
    if not is_replaceable(path, lambda: weights_in(path) == expert.weights.sha256):
        raise GraftsegError(
            f"{path}: this file would be overwritten, and it is no export of this expert '{expert.name}'. "
            "Give --out another name, or remove the file."
        )


def _licensed(experts: list[Expert], licence: str | None) -> list[Expert]:
    """Give `licence` to the experts that have none. An imported expert keeps the terms that it came with."""
    if licence and not licence.isprintable():
        raise GraftsegError(f"--licence is {licence!r}. Give one line, such as CC-BY-4.0 or the address of the terms.")
    exported = experts[-1]
    if licence and exported.licence not in (None, licence):
        raise GraftsegError(
            f"'{exported.name}' was imported under the licence '{exported.licence}', which stays on its card. "
            "Leave --licence out."
        )
    return [expert.replace(licence=expert.licence or licence or None) for expert in experts]
