"""Predicting for files and folders: one output for each scan, and a manifest of them all."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from graftseg.datasets import Input, find_inputs, read_each
from graftseg.inference.predictor import Predictor
from graftseg.outputs.corrections import remeasured
from graftseg.outputs.files import Outputs
from graftseg.outputs.manifest import MANIFEST, Outcome, writing_to
from graftseg.outputs.naming import Task, name_outputs
from graftseg.outputs.state import BatchState
from graftseg.outputs.volumes import VOLUMES, measure_volumes
from graftseg.rendering.colours import colour_of
from graftseg.runtime.errors import DataError, GraftsegError, as_data_error
from graftseg.runtime.files import digest
from graftseg.runtime.progress import Progress
from graftseg.scans import Scan, files_of, read_scan
from graftseg.store.lock import FolderLock


def predict_files(predictor: Predictor, paths: Sequence[Path], outputs: Outputs, progress: Progress) -> list[Outcome]:
    """Segment every scan in `paths`, write its outputs, and return the outcomes in the order of the inputs.

    One bad scan does not stop the rest, and a scan that an earlier run has finished is skipped. Under torchrun, the
    processes take turns at the scans. Only rank 0 holds the lock and writes the manifest.
    """
    processes = predictor.cache.compute.processes
    if not processes.is_main:
        tasks, state = processes.receive()
        state.rank = processes.rank
        kept = _predict_each(tasks[processes.rank :: processes.size], predictor, state, progress)
        processes.all_gather((kept, state.cases))
        return list(processes.receive())  # rank 0 sends the outcomes once it has written the manifest
    with ExitStack() as stack:
        with processes.leading():
            if outputs.folder.resolve().is_relative_to(predictor.cache.model.folder.resolve()):
                raise GraftsegError(
                    f"{outputs.folder}: this is inside the model, which holds no masks. Choose another --out."
                )
            stack.enter_context(locked(outputs.folder))
            state = BatchState(outputs)
            tasks = _open(paths, predictor, state, progress)
        processes.broadcast((tasks, state))
        try:
            kept = _predict_each(tasks[:: processes.size], predictor, state, progress)
        except BaseException:
            if processes.size == 1:  # otherwise the journals stay, since the others may still be adding to theirs
                state.close()
            raise
        shares = processes.all_gather((kept, state.cases))
        state.cases = []
        for index, task in enumerate(tasks):
            state.note(outputs.names(task.item), shares[index % processes.size][1][index // processes.size])
        with processes.leading():
            _close(tasks, state, sum(count for count, _ in shares), progress)
    return processes.broadcast(state.cases)


def _open(paths: Sequence[Path], predictor: Predictor, state: BatchState, progress: Progress) -> list[Task]:
    """Find the inputs, name their outputs, and record that the run has begun."""
    outputs, out = state.outputs, state.outputs.folder
    # An output folder inside an input folder holds earlier masks, not scans.
    is_skipped = state.has_manifest and not any(path.resolve().is_relative_to(out.resolve()) for path in paths)
    inputs = [part for item in find_inputs(paths, out if is_skipped else None) for part in _as_scans(item, predictor)]
    tasks = name_outputs(inputs, state)
    _refuse_overwriting(tasks, state)
    if renamed := [task for task in tasks if task.item != task.identity.item]:
        progress.say(
            f"{len(renamed)} of the outputs were renamed, so that earlier masks keep their names. "
            f"The mask of {renamed[0].item.paths[0]} is {outputs.names(renamed[0].item)[0]}."
        )
    if outdated := [outcome for task in tasks for outcome in task.outdated]:
        aside = out / state.set_aside(outdated)
        progress.say(
            f"Moved {len(outdated)} earlier mask(s) to {aside}, since their input files may hold other scans now."
        )
    state.open(outputs.names(task.item)[0] for task in tasks)
    return tasks


def _close(tasks: Sequence[Task], state: BatchState, kept: int, progress: Progress) -> None:
    """Measure corrected masks again, and write the records. `kept` counts the outputs from earlier runs."""
    inputs = {case.input_sha256: task.item for task, case in zip(tasks, state.cases, strict=True) if case.input_sha256}
    state.update_edited(lambda outcome: remeasured(outcome, state.outputs, inputs))
    state.close()
    if edited := sum(outcome.is_edited for outcome in state.cases):
        progress.say(f"Kept {edited} of the masks as they were corrected. Remove one to have it predicted again.")
    if kept > edited:
        progress.say(
            f"Kept {kept - edited} of the masks as an earlier run made them, from the same scans, model and options."
        )


def _predict_each(tasks: Sequence[Task], predictor: Predictor, state: BatchState, progress: Progress) -> int:
    """Segment each scan while the next is read. Return how many scans an earlier run had finished."""
    outputs, job, kept = state.outputs, _job(predictor, state.outputs), 0

    def load(task: Task) -> Outcome | tuple[Scan, str | None]:
        with as_data_error(task.item.paths[0]):
            # The digest comes first, so that a file that changes meanwhile is done again.
            content, asked = task.identity.input_sha256, outputs.asked(task.item)
            fingerprint = content and digest((job, content))
            earlier = state.corrected(asked[0]) or state.finished(asked, fingerprint)
            return earlier or (read_scan(task.item.paths), fingerprint)

    with progress.task("Predicting") as update, closing(read_each(load, tasks, 1)) as loads:
        for count, task in enumerate(tasks, 1):
            loaded, names = next(loads), outputs.names(task.item)
            kept += isinstance(loaded, Outcome)
            # The variable is reused, so that this scan is freed before the next is read.
            loaded = loaded if isinstance(loaded, Outcome) else _outcome(predictor, task.item, loaded, state)
            if not loaded.output and (corrected := state.corrected(names[0])):  # it was corrected meanwhile
                loaded, kept = corrected, kept + 1
            state.finish(names, loaded.replace(**task.identity.fields()))
            update(count / len(tasks), f"{count} of {len(tasks)} scans")
    return kept


def _job(predictor: Predictor, outputs: Outputs) -> object:
    """Return all that a scan's output depends on, besides the scan."""
    experts = [file.sha256 for file in predictor.cache.model.manifest.experts]
    chosen = predictor.expert and predictor.expert.name
    options = chosen, sorted(predictor.wanted), predictor.options, predictor.overrides, outputs.form, outputs.wanted
    return version("graftseg"), experts, options


def _as_scans(item: Input, predictor: Predictor) -> list[Input]:
    """Decide whether numbered files are one scan's channels or a scan each. The router does so as for a fourth axis."""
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


def _refuse_overwriting(tasks: Sequence[Task], state: BatchState) -> None:
    """Refuse a run that would overwrite an input, or a file that `predict` did not write."""
    outputs = state.outputs
    files = [path.resolve() for task in tasks for source in task.item.paths for path in files_of(source)]
    sources = {*files, *(file.parent for file in files)}
    # An input's original name counts too, so that an earlier mask that is given as a scan is refused, not renamed.
    asked = (name for task in tasks for item in (task.identity.item, task.item) for name in outputs.asked(item))
    for name in dict.fromkeys([MANIFEST, VOLUMES, *asked]):
        if (outputs.folder / name).resolve() in sources:
            raise GraftsegError(f"{outputs.folder / name}: a mask would overwrite this input. Choose another --out.")
    for name in (MANIFEST, VOLUMES, *(outputs.names(task.item)[0] for task in tasks)):
        if name not in state.earlier and not state.may_replace(name):
            raise GraftsegError(
                f"{outputs.folder / name}: not as an earlier `predict` left it, and would be overwritten. "
                "Rename it, or choose another --out."
            )


def _outcome(
    predictor: Predictor, item: Input, loaded: tuple[Scan, str | None] | DataError, state: BatchState
) -> Outcome:
    """Segment one scan and write its outputs. Any failure becomes the outcome's error."""
    try:
        if isinstance(loaded, DataError):
            raise loaded
        with as_data_error(item.paths[0]):
            return _predicted(predictor, item, *loaded, state)
    except DataError as error:
        return Outcome(input=str(item.paths[0]), status="error", message=str(error))


def _predicted(predictor: Predictor, item: Input, scan: Scan, fingerprint: str | None, state: BatchState) -> Outcome:
    outputs = state.outputs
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
    extras = [name for name in asked if state.may_replace(name)]
    for name in (output, *extras):
        state.begin(name)
        outputs.remove(name)  # after a kill, a correction to the earlier output would look like a half-written one
    written = {
        "output": output,
        "masks": outputs.write(result, item, extras),
        "sha256": outputs.checksum(output),
        "extras": {name: outputs.checksum(name) for name in extras},
    }
    if kept := [name for name in asked if name not in extras]:
        written["message"] = f"Kept {' and '.join(kept)}, which somebody has changed. It may show another mask."
    return outcome.replace(**written)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create the output folder and hold its lock. A run that writes nothing leaves no folder behind."""
    busy = GraftsegError(f"{folder}: another `predict` is writing here. Wait for it to end, or choose another --out.")
    with closing(FolderLock(folder / ".manifest.lock", busy)) as lock:
        with writing_to(folder):
            lock.acquire()
        yield
