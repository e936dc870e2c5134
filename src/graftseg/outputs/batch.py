"""Predicting for files and folders: an output per scan, and a manifest of them all."""

import hashlib
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from graftseg.datasets import Input, find_inputs, read_each
from graftseg.inference.predictor import Predictor
from graftseg.outputs.corrections import remeasured
from graftseg.outputs.files import Outputs
from graftseg.outputs.ledger import Ledger
from graftseg.outputs.locking import locked
from graftseg.outputs.manifest import MANIFEST, Outcome
from graftseg.outputs.naming import Task, name_outputs
from graftseg.outputs.volumes import VOLUMES, measure_volumes
from graftseg.rendering.colours import colour_of
from graftseg.runtime.errors import DataError, GraftsegError, as_data_error
from graftseg.runtime.progress import Progress
from graftseg.scans import Scan, files_of, read_scan


def predict_files(predictor: Predictor, paths: Sequence[Path], outputs: Outputs, progress: Progress) -> list[Outcome]:
    """One bad scan does not stop the rest, and one that an earlier run has done is not done again.

    The members of a team take turns at the scans. Its leader alone holds the lock and writes the manifest.
    """
    processes = predictor.cache.compute.processes
    if not processes.is_leader:
        tasks, ledger = processes.receive()
        ledger.member = processes.rank
        processes.all_gather(
            (_predict_each(tasks[processes.rank :: processes.size], predictor, ledger, progress), ledger.cases)
        )
        return list(processes.receive())  # which comes once the manifest is written
    with ExitStack() as stack:
        with processes.leading():
            if outputs.folder.resolve().is_relative_to(predictor.cache.model.folder.resolve()):
                raise GraftsegError(
                    f"{outputs.folder}: this is inside the model, which holds no masks. Choose another --out."
                )
            stack.enter_context(locked(outputs.folder))
            ledger = Ledger(outputs)
            tasks = _open(paths, predictor, ledger, progress)
        processes.broadcast((tasks, ledger))
        try:
            kept = _predict_each(tasks[:: processes.size], predictor, ledger, progress)
        except BaseException:
            if processes.size == 1:  # otherwise the journals stay, since the others may still be adding to theirs
                ledger.close()
            raise
        shares = processes.all_gather((kept, ledger.cases))
        ledger.cases = []
        for place, task in enumerate(tasks):
            ledger.note(outputs.names(task.item), shares[place % processes.size][1][place // processes.size])
        with processes.leading():
            _close(tasks, ledger, sum(count for count, _ in shares), progress)
    return processes.broadcast(ledger.cases)


def _open(paths: Sequence[Path], predictor: Predictor, ledger: Ledger, progress: Progress) -> list[Task]:
    """Find the inputs, name their outputs, and record that the run has begun."""
    outputs, out = ledger.outputs, ledger.outputs.folder
    # An output folder inside an input folder holds earlier masks, not scans.
    is_skipped = ledger.has_manifest and not any(path.resolve().is_relative_to(out.resolve()) for path in paths)
    inputs = [part for item in find_inputs(paths, out if is_skipped else None) for part in _as_scans(item, predictor)]
    tasks = name_outputs(inputs, ledger)
    _refuse_overwriting(tasks, ledger)
    if renamed := [task for task in tasks if task.item != task.identity.item]:
        progress.say(
            f"{len(renamed)} of the outputs are named so that earlier masks keep their names. "
            f"That of {renamed[0].item.paths[0]} is {outputs.names(renamed[0].item)[0]}."
        )
    if outdated := [outcome for task in tasks for outcome in task.outdated]:
        aside = out / ledger.set_aside(outdated)
        progress.say(
            f"Moved {len(outdated)} earlier mask(s) to {aside}, since their input files may hold other scans now."
        )
    ledger.open(outputs.names(task.item)[0] for task in tasks)
    return tasks


def _close(tasks: Sequence[Task], ledger: Ledger, kept: int, progress: Progress) -> None:
    """Measure corrected masks again, and write the records. `kept` outputs are from earlier runs."""
    inputs = {case.input_sha256: task.item for task, case in zip(tasks, ledger.cases, strict=True) if case.input_sha256}
    ledger.update_edited(lambda outcome: remeasured(outcome, ledger.outputs, inputs))
    ledger.close()
    if edited := sum(outcome.is_edited for outcome in ledger.cases):
        progress.say(f"Kept {edited} of the masks as they were corrected. Remove one to have it predicted again.")
    if kept > edited:
        progress.say(
            f"Kept {kept - edited} of the masks as an earlier run made them, from the same scans, model and options."
        )


def _predict_each(tasks: Sequence[Task], predictor: Predictor, ledger: Ledger, progress: Progress) -> int:
    """The next scan is read while this one is segmented. Returns how many an earlier run had done."""
    outputs, job, kept = ledger.outputs, _job(predictor, ledger.outputs), 0

    def load(task: Task) -> Outcome | tuple[Scan, str | None]:
        with as_data_error(task.item.paths[0]):
            # The digest comes first, so that a file that changes meanwhile is done again.
            content, asked = task.identity.input_sha256, outputs.asked(task.item)
            fingerprint = content and hashlib.sha256(job + content.encode()).hexdigest()
            earlier = ledger.corrected(asked[0]) or ledger.finished(asked, fingerprint)
            return earlier or (read_scan(task.item.paths), fingerprint)

    with progress.task("Predicting") as update, closing(read_each(load, tasks, 1)) as loads:
        for count, task in enumerate(tasks, 1):
            loaded, names = next(loads), outputs.names(task.item)
            kept += isinstance(loaded, Outcome)
            # Under the same name, so that the scan is let go before the next is asked for.
            loaded = loaded if isinstance(loaded, Outcome) else _outcome(predictor, task.item, loaded, ledger)
            if not loaded.output and (corrected := ledger.corrected(names[0])):  # while its scan was segmented
                loaded, kept = corrected, kept + 1
            ledger.finish(names, loaded.replace(**task.identity.fields()))
            update(count / len(tasks), f"{count} of {len(tasks)} scans")
    return kept


def _job(predictor: Predictor, outputs: Outputs) -> bytes:
    """All that a scan's output depends on, besides the scan."""
    experts = [file.sha256 for file in predictor.cache.model.manifest.experts]
    chosen = predictor.expert and predictor.expert.name
    options = chosen, sorted(predictor.wanted), predictor.options, predictor.overrides, outputs.form, outputs.wanted
    return ascii((version("graftseg"), experts, options)).encode()


def _as_scans(item: Input, predictor: Predictor) -> list[Input]:
    """Numbered files may be one scan's channels, or a scan each. The router decides, as for a fourth axis."""
    channels = {expert.plan.preprocessing.channels for expert in predictor.candidates}
    if len(item.paths) == 1 or len(item.paths) not in channels:
        return item.separately()
    if not channels & {1, 3}:
        return [item]
    try:
        with as_data_error(item.paths[0]):
            route = predictor.router.route(replace(read_scan(item.paths), may_be_time=True))
    except DataError:
        return item.separately()
    return [item] if len(route.frames) == 1 else item.separately()


def _refuse_overwriting(tasks: Sequence[Task], ledger: Ledger) -> None:
    outputs = ledger.outputs
    files = [path.resolve() for task in tasks for source in task.item.paths for path in files_of(source)]
    sources = {*files, *(file.parent for file in files)}
    # Under its first name too: an earlier mask that is given as a scan is refused, not renamed.
    asked = (name for task in tasks for item in (task.identity.item, task.item) for name in outputs.asked(item))
    for name in dict.fromkeys([MANIFEST, VOLUMES, *asked]):
        if (outputs.folder / name).resolve() in sources:
            raise GraftsegError(f"{outputs.folder / name}: a mask would overwrite this input. Choose another --out.")
    for name in (MANIFEST, VOLUMES, *(outputs.names(task.item)[0] for task in tasks)):
        if name not in ledger.earlier and not ledger.may_replace(name):
            raise GraftsegError(
                f"{outputs.folder / name}: not as an earlier `predict` left it, and would be overwritten. "
                "Rename it, or choose another --out."
            )


def _outcome(predictor: Predictor, item: Input, loaded: tuple[Scan, str | None] | DataError, ledger: Ledger) -> Outcome:
    try:
        if isinstance(loaded, DataError):
            raise loaded
        with as_data_error(item.paths[0]):
            return _predicted(predictor, item, *loaded, ledger)
    except DataError as error:
        return Outcome(input=str(item.paths[0]), status="error", message=str(error))


def _predicted(predictor: Predictor, item: Input, scan: Scan, fingerprint: str | None, ledger: Ledger) -> Outcome:
    outputs = ledger.outputs
    outputs.check(scan, item)
    result = predictor.predict(scan)
    outcome = Outcome(
        input=str(item.paths[0]),
        status=result.status,
        review=result.review,
        experts=result.experts,
        labels=dict(result.labels),
        parents=dict(result.parents),
        hosts=dict(result.hosts),
        distances=dict(result.distances),
        message=result.message,
        colours={name: "#" + bytes(colour_of(name)).hex() for name in result.labels.values()},
        volumes=measure_volumes(result),
        fingerprint=fingerprint,
    )
    if result.status != "ok":
        return outcome
    output, *asked = outputs.asked(item)
    extras = [name for name in asked if ledger.may_replace(name)]
    for name in (output, *extras):
        ledger.begin(name)
        outputs.remove(name)  # after a kill, a correction to the earlier output would pass for a half-written one
    written = {
        "output": output,
        "masks": outputs.write(result, item, extras),
        "sha256": outputs.checksum(output),
        "extras": {name: outputs.checksum(name) for name in extras},
    }
    if kept := [name for name in asked if name not in extras]:
        written["message"] = f"Kept {' and '.join(kept)}, which somebody has changed. It may show another mask."
    return outcome.replace(**written)
