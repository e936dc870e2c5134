"""Predicting for files and folders: a label map per scan, and a manifest of them all."""

from collections.abc import Sequence
from pathlib import Path

from graftseg.datasets import Input, find_inputs, read_each
from graftseg.errors import DataError, GraftsegError
from graftseg.inference.manifest import MANIFEST, Outcome, read_manifest, write_manifest
from graftseg.inference.predicting import Predictor
from graftseg.progress import Progress
from graftseg.scans import Scan, label_suffix, read_scan, write_labels


def predict_files(predictor: Predictor, paths: Sequence[Path], out: Path, progress: Progress) -> list[Outcome]:
    """One bad scan does not stop the rest. The next scan is read while this one is segmented."""
    inputs = _inputs(paths, out, {expert.plan.view.channels for expert in predictor.candidates})
    _refuse_overwriting(inputs, out, predictor.library.model.folder)
    outcomes: list[Outcome] = []
    write_manifest(out, outcomes)
    try:
        with progress.task("Predicting") as update:
            scans = read_each(lambda item: read_scan(item.paths), inputs, 1)
            for item, scan in zip(inputs, scans, strict=True):
                outcomes.append(_outcome(predictor, item, scan, out))
                update(len(outcomes) / len(inputs), f"{len(outcomes)} of {len(inputs)} scans")
    finally:
        write_manifest(out, outcomes)
    return outcomes


def _inputs(paths: Sequence[Path], out: Path, channels: set[int]) -> list[Input]:
    """An output folder inside an input folder holds earlier masks, not scans."""
    is_inside = not any(path.resolve().is_relative_to(out.resolve()) for path in paths)
    found = find_inputs(paths, out if is_inside and read_manifest(out) is not None else None)
    # Numbered files are one scan's channels only if some expert takes that many.
    return [part for item in found for part in ([item] if len(item.paths) in channels else item.separately())]


def _output(item: Input) -> str:
    return item.name + label_suffix(item.paths[0])


def _refuse_overwriting(inputs: Sequence[Input], out: Path, model: Path) -> None:
    if out.resolve().is_relative_to(model.resolve()):
        raise GraftsegError(f"{out}: this is inside the model, which holds no masks. Choose another --out.")
    sources = {path.resolve() for item in inputs for path in item.paths}
    is_ours = read_manifest(out) is not None
    for target in (out / name for name in (MANIFEST, *map(_output, inputs))):
        if target.resolve() in sources:
            raise GraftsegError(f"{target}: a mask would overwrite this input. Choose another --out.")
        if not is_ours and target.exists():
            raise GraftsegError(
                f"{target}: not from an earlier `predict`, and would be overwritten. Choose another --out."
            )


def _outcome(predictor: Predictor, item: Input, scan: Scan | DataError, out: Path) -> Outcome:
    source = str(item.paths[0])
    if isinstance(scan, DataError):
        return Outcome(input=source, status="error", message=str(scan))
    try:
        result = predictor.predict(scan)
        if result.voxels is not None:
            write_labels(result.voxels, scan, out / _output(item))
    except DataError as error:
        return Outcome(input=source, status="error", message=str(error))
    return Outcome(
        input=source,
        output=None if result.voxels is None else _output(item),
        status=result.status,
        experts=result.experts,
        labels=dict(result.labels),
        parents=dict(result.parents),
        distances=dict(result.distances),
        message=result.message,
    )
