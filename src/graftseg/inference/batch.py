"""Predicting for files and folders: an output per scan, and a manifest of them all."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from graftseg.datasets import Input, find_inputs, read_each
from graftseg.errors import DataError, GraftsegError
from graftseg.inference.manifest import MANIFEST, Manifest, Outcome
from graftseg.inference.outputs import Outputs
from graftseg.inference.predicting import Predictor
from graftseg.progress import Progress
from graftseg.scans import Scan, read_scan


def predict_files(predictor: Predictor, paths: Sequence[Path], outputs: Outputs, progress: Progress) -> list[Outcome]:
    """One bad scan does not stop the rest. The next scan is read while this one is segmented."""
    out = outputs.folder
    before = Manifest.read(out)
    # An output folder inside an input folder holds earlier masks, not scans.
    skipped = out if before and not any(path.resolve().is_relative_to(out.resolve()) for path in paths) else None
    inputs = [part for item in find_inputs(paths, skipped) for part in _as_scans(item, predictor)]
    if out.resolve().is_relative_to(predictor.library.model.folder.resolve()):
        raise GraftsegError(f"{out}: this is inside the model, which holds no masks. Choose another --out.")
    _refuse_overwriting(inputs, outputs, before)
    earlier = before.masks if before else {}
    pending = dict.fromkeys([*(before.pending if before else ()), *map(outputs.name, inputs)])
    outcomes: list[Outcome] = []

    def record() -> None:
        Manifest(cases=tuple(outcomes), earlier=tuple(earlier.values()), pending=tuple(pending)).write(out)

    record()
    try:
        with progress.task("Predicting") as update:
            scans = read_each(lambda item: read_scan(item.paths), inputs, 1)
            for item, scan in zip(inputs, scans, strict=True):
                outcomes.append(_outcome(predictor, item, scan, outputs))
                del pending[outputs.name(item)]
                if earlier.pop(outputs.name(item), None) and outcomes[-1].output is None:
                    outputs.remove(item)  # it would pass for this run's
                update(len(outcomes) / len(inputs), f"{len(outcomes)} of {len(inputs)} scans")
    finally:
        record()
    return outcomes


def _as_scans(item: Input, predictor: Predictor) -> list[Input]:
    """Numbered files may be one scan's channels, or a scan each. The router decides, as for a fourth axis."""
    channels = {expert.plan.view.channels for expert in predictor.candidates}
    if len(item.paths) == 1 or len(item.paths) not in channels:
        return item.separately()
    if not channels & {1, 3}:
        return [item]
    try:
        route = predictor.route(replace(read_scan(item.paths), may_be_time=True))
    except DataError:
        return item.separately()
    return [item] if len(route.frames) == 1 else item.separately()


def _refuse_overwriting(inputs: Sequence[Input], outputs: Outputs, before: Manifest | None) -> None:
    """Only what `predict` itself wrote may be replaced, and not once somebody has corrected it."""
    files = [path.resolve() for item in inputs for path in item.paths]
    sources = {*files, *(file.parent for file in files)}
    ours, written = ({MANIFEST, *before.pending}, before.masks) if before else (set(), {})
    for name in (MANIFEST, *map(outputs.name, inputs)):
        target = outputs.folder / name
        if target.resolve() in sources:
            raise GraftsegError(f"{target}: a mask would overwrite this input. Choose another --out.")
        if target.exists() and name not in ours and not (name in written and outputs.is_as_left(written[name])):
            raise GraftsegError(
                f"{target}: not as an earlier `predict` left it, and would be overwritten. Choose another --out."
            )


def _outcome(predictor: Predictor, item: Input, scan: Scan | DataError, outputs: Outputs) -> Outcome:
    source = str(item.paths[0])
    try:
        if isinstance(scan, DataError):
            raise scan
        result = predictor.predict(scan)
        output, masks = (outputs.name(item), outputs.write(result, item)) if result.status == "ok" else (None, {})
    except DataError as error:
        return Outcome(input=source, status="error", message=str(error))
    return Outcome(
        input=source,
        output=output,
        status=result.status,
        experts=result.experts,
        labels=dict(result.labels),
        parents=dict(result.parents),
        hosts=dict(result.hosts),
        distances=dict(result.distances),
        message=result.message,
        sha256=output and outputs.checksum(output),
        masks=masks,
    )
