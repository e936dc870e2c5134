"""Predicting for files and folders: an output per scan, and a manifest of them all."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from graftseg.datasets import Input, find_inputs, read_each
from graftseg.errors import DataError, GraftsegError
from graftseg.inference.colours import colour_of
from graftseg.inference.ledger import Ledger
from graftseg.inference.manifest import MANIFEST, Outcome
from graftseg.inference.outputs import Outputs
from graftseg.inference.predicting import Predictor
from graftseg.inference.volumes import VOLUMES, measure
from graftseg.progress import Progress
from graftseg.scans import Scan, Series, files_of, read_scan


def predict_files(predictor: Predictor, paths: Sequence[Path], outputs: Outputs, progress: Progress) -> list[Outcome]:
    """One bad scan does not stop the rest, and one that an earlier run has done is not done again.

    The next scan is read while this one is segmented.
    """
    out, ledger = outputs.folder, Ledger(outputs)
    # An output folder inside an input folder holds earlier masks, not scans.
    skipped = out if ledger.before and not any(path.resolve().is_relative_to(out.resolve()) for path in paths) else None
    inputs = [part for item in find_inputs(paths, skipped) for part in _as_scans(item, predictor)]
    if out.resolve().is_relative_to(predictor.library.model.folder.resolve()):
        raise GraftsegError(f"{out}: this is inside the model, which holds no masks. Choose another --out.")
    _refuse_overwriting(inputs, ledger)
    job, kept = _job(predictor, outputs), 0

    def load(item: Input) -> Outcome | tuple[Scan, str | None]:
        fingerprint = _fingerprint(job, item)  # first, so that a file that changes meanwhile is done again
        return ledger.finished(outputs.name(item), fingerprint) or (read_scan(item.paths), fingerprint)

    ledger.open(map(outputs.name, inputs))
    try:
        with progress.task("Predicting") as update:
            for item, loaded in zip(inputs, read_each(load, inputs, 1), strict=True):
                kept += isinstance(loaded, Outcome)
                outcome = loaded if isinstance(loaded, Outcome) else _outcome(predictor, item, loaded, ledger)
                ledger.finish(outputs.name(item), outcome.model_copy(update=_origin(item)))
                update(len(ledger.cases) / len(inputs), f"{len(ledger.cases)} of {len(inputs)} scans")
    finally:
        ledger.close()
    if kept:
        progress.say(f"Kept {kept} of the masks as an earlier run made them, from the same scans, model and options.")
    return ledger.cases


def _job(predictor: Predictor, outputs: Outputs) -> bytes:
    """All that a scan's output depends on, besides the scan."""
    experts = [file.sha256 for file in predictor.library.model.manifest.experts]
    chosen = predictor.expert and predictor.expert.name
    return ascii((version("graftseg"), experts, chosen, sorted(predictor.wanted), outputs.form)).encode()


def _fingerprint(job: bytes, item: Input) -> str | None:
    """By content, since copying changes a file's time, and some edits keep both that and its size."""
    digest = hashlib.sha256(job)
    try:
        for path in (path for source in item.paths for path in files_of(source)):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    except OSError:
        return None  # reading the scan reports it
    return digest.hexdigest()


def _origin(item: Input) -> dict[str, object]:
    source = item.paths[0]
    if isinstance(source, Series):
        return {"input": str(source.path), "series": source.first.series_number}
    return {"input": str(source)}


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


def _refuse_overwriting(inputs: Sequence[Input], ledger: Ledger) -> None:
    files = [path.resolve() for item in inputs for source in item.paths for path in files_of(source)]
    sources = {*files, *(file.parent for file in files)}
    for name in (MANIFEST, VOLUMES, *map(ledger.outputs.name, inputs)):
        target = ledger.outputs.folder / name
        if target.resolve() in sources:
            raise GraftsegError(f"{target}: a mask would overwrite this input. Choose another --out.")
        if not ledger.may_replace(name):
            raise GraftsegError(
                f"{target}: not as an earlier `predict` left it, and would be overwritten. Choose another --out."
            )


def _outcome(predictor: Predictor, item: Input, loaded: tuple[Scan, str | None] | DataError, ledger: Ledger) -> Outcome:
    source, outputs, output, masks = str(item.paths[0]), ledger.outputs, None, {}
    try:
        if isinstance(loaded, DataError):
            raise loaded
        scan, fingerprint = loaded
        outputs.check(scan, item)
        result = predictor.predict(scan)
        if result.status == "ok":
            ledger.begin(output := outputs.name(item))
            masks = outputs.write(result, item)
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
        colours={name: "#" + bytes(colour_of(name)).hex() for name in result.labels.values()},
        volumes=measure(result),
        fingerprint=fingerprint,
    )
