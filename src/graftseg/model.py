"""The public API. Torch is imported by the first call that computes, so that the others answer at once."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graftseg.config.budget import Budget
from graftseg.runtime.errors import DataError, GraftsegError
from graftseg.runtime.processes import SINGLE_PROCESS, ProcessGroup
from graftseg.runtime.progress import Progress, ProgressCallback
from graftseg.store.folder import Snapshot, is_model, open_for_reading
from graftseg.store.summary import summarise

if TYPE_CHECKING:
    from nibabel.spatialimages import SpatialImage
    from numpy.typing import ArrayLike
    from SimpleITK import Image

    from graftseg.datasets import Survey
    from graftseg.inference.result import Result
    from graftseg.metrics import Evaluation
    from graftseg.networks.cache import ModelCache
    from graftseg.outputs.manifest import Outcome
    from graftseg.runtime.devices import Compute
    from graftseg.sharing import Forgotten, Imported
    from graftseg.store.records import Expert
    from graftseg.training.job import Request

Location = str | PathLike[str]


class Model:
    """A model folder. Its first expert creates it.

    One object may be used from several threads. Each call sees the model as it was when the call began, and only one
    call at a time can change it. Bad input raises `GraftsegError`, and changes nothing.

    Args:
        folder: The model's folder.
        device: "cpu", "cuda" or "cuda:N". By default, a GPU if there is one.
        threads: The number of CPU threads for each call. By default, all that the process may use.
        quiet: Write no progress to standard error.
        distributed: Share `learn` and `predict_files` among the processes that `torchrun` started. Each of them
            must then make the same calls.
    """

    def __init__(
        self,
        folder: Location,
        *,
        device: str | None = None,
        threads: int | None = None,
        quiet: bool = False,
        distributed: bool = False,
    ) -> None:
        self.folder, self._processes = Path(folder), ProcessGroup.launched() if distributed else SINGLE_PROCESS
        self._device, self._threads, self._progress = device, threads, Progress(quiet or not self._processes.is_main)
        self._cache: ModelCache | None = None
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"Model({str(self.folder)!r})"

    @property
    def experts(self) -> list[str]:
        """The experts' names, oldest first."""
        return [expert.name for expert in Snapshot.open(self.folder).experts] if is_model(self.folder) else []

    def info(self) -> dict[str, Any]:
        """Describe the families, structures and experts, as values that JSON can hold."""
        return summarise(Snapshot.open(self.folder))

    def learn(
        self,
        data: Location,
        *,
        name: str | None = None,
        minutes: float | None = None,
        steps: int | None = None,
        extends: str | None = None,
        replaces: str | None = None,
        recipe: Location | None = None,
        labels: Mapping[int, str] | None = None,
        seed: int = 0,
        force: bool = False,
        settings: Mapping[str, object] | None = None,
        progress: ProgressCallback | None = None,
        cancel: threading.Event | None = None,
        started: float | None = None,
    ) -> Expert:
        """Add an expert for a labelled data set, and return its record.

        Args:
            data: A folder of labelled scans, or a CSV file that lists them.
            name: The new expert's name. With `replaces` it may be left out, and is then numbered.
            minutes: The wall time of the whole call. With neither this nor `steps`, the plan picks a length.
            steps: The number of training steps. With the same `seed`, such a run repeats exactly.
            extends: An expert whose family the new one joins.
            replaces: An expert to start from, and to take over from.
            recipe: A built-in recipe's name, or a TOML file.
            labels: The names of structures, by their values in the masks.
            seed: The seed of the first weights, the sampling and the augmentation.
            force: Store the expert even if it learned nothing. Otherwise that raises `GraftsegError`.
            settings: Overrides of keys in the recipe or the plan, such as `{"mirror": False}`.
            progress: Called often with the stage's title, the share of it that is done, and a short status.
            cancel: Set this event from another thread to end the call with `CancelledError`.
            started: The `time.monotonic()` from which `minutes` count, if that is not now.
        """
        budget = Budget(minutes, steps, started or time.monotonic())
        from graftseg.training.job import Request

        request = Request(
            budget=budget,
            labelled=Path(data),
            name=name,
            recipe=_path(recipe),
            extends=extends,
            replaces=replaces,
            labels=labels or {},
            settings=settings or {},
            seed=seed,
            force=force,
        )
        return self._train(request, progress, cancel)

    def plan(
        self,
        data: Location,
        *,
        name: str | None = None,
        minutes: float | None = None,
        steps: int | None = None,
        extends: str | None = None,
        replaces: str | None = None,
        recipe: Location | None = None,
        labels: Mapping[int, str] | None = None,
        settings: Mapping[str, object] | None = None,
    ) -> dict[str, Any]:
        """Read the data as `learn` would with these arguments, and return every key of its plan and its recipe.

        Nothing is trained or stored. Each key can be given in `settings`.
        """
        budget = Budget(minutes, steps, time.monotonic())
        from graftseg.routing.placement import numbered_name
        from graftseg.store.writing import preview_writer
        from graftseg.training.job import Request
        from graftseg.training.pipeline import dry_run

        request = Request(
            budget=budget,
            labelled=Path(data),
            name=name if name or replaces else numbered_name("new", {each.casefold() for each in self.experts}),
            recipe=_path(recipe),
            extends=extends,
            replaces=replaces,
            labels=labels or {},
            settings=settings or {},
        )
        writer = preview_writer(self.folder)
        with self._computing(writer.draft()) as cache:
            return dry_run(request, cache, writer, self._progress)

    def adapt(
        self,
        *,
        target: Location,
        name: str | None = None,
        source: Location | None = None,
        from_expert: str | None = None,
        minutes: float | None = None,
        steps: int | None = None,
        replaces: str | None = None,
        recipe: Location | None = None,
        labels: Mapping[int, str] | None = None,
        seed: int = 0,
        settings: Mapping[str, object] | None = None,
        progress: ProgressCallback | None = None,
        cancel: threading.Event | None = None,
        started: float | None = None,
    ) -> Expert:
        """Add an expert for unlabelled scans, and return its record. An adaptation that failed raises `GraftsegError`.

        Args:
            target: A folder of scans. Masks among them are never read.
            source: Labelled scans of another kind, such as another modality.
            from_expert: An expert to start from, in place of `source`.

        The other arguments are those of `learn`. `labels` names the structures of `source`.
        """
        budget = Budget(minutes, steps, started or time.monotonic())
        if self._processes.size > 1:
            raise GraftsegError("`adapt` runs in one process. Start it without torchrun.")
        if (source is None) == (from_expert is None):
            raise GraftsegError("Give --source with labelled scans, or --from with an expert, but not both.")
        if labels and source is None:
            raise GraftsegError("--label names the labels of --source. With --from, structures keep their names.")
        from graftseg.training.job import Request

        request = Request(
            budget=budget,
            labelled=_path(source),
            unlabelled=Path(target),
            from_expert=from_expert,
            name=name,
            recipe=_path(recipe),
            replaces=replaces,
            labels=labels or {},
            settings=settings or {},
            seed=seed,
        )
        return self._train(request, progress, cancel)

    def export(
        self, expert: str, out: Location, *, format: str = "graft", licence: str | None = None
    ) -> dict[str, Any]:
        """Write one expert to a file, and return its model card.

        Args:
            expert: The expert's name.
            out: The file to write.
            format: "graft" is for another model to import, and includes the experts that this one depends on. "onnx"
                is its merged network, with a JSON file beside it that describes the steps before and after.
            licence: The terms to state on the card.
        """
        from graftseg.sharing import export

        with open_for_reading(self.folder) as model:
            return export(model, expert, Path(out), format, licence)

    def import_expert(self, file: Location, *, name: str | None = None, extends: str | None = None) -> Imported:
        """Add the expert in an exported file. Earlier masks stay as they were.

        Args:
            file: A file that `export` wrote.
            name: The expert's name in this model. By default it keeps its own.
            extends: An expert whose family it joins. By default it starts its own.
        """
        from graftseg.sharing import import_file
        from graftseg.store.writing import writing

        with writing(self.folder) as writer:
            return import_file(Path(file), name, writer, self._progress, extends)

    def forget(self, expert: str) -> Forgotten:
        """Remove the `expert` of this name. If others depend on it, `GraftsegError` names them."""
        from graftseg.sharing import forget
        from graftseg.store.writing import writing

        Snapshot.open(self.folder)
        with writing(self.folder) as writer:
            return forget(expert, writer)

    def predict(
        self,
        scan: Location | Sequence[Location] | SpatialImage | Image | ArrayLike,
        spacing_mm: Sequence[float] | None = None,
        *,
        affine: ArrayLike | None = None,
        expert: str | None = None,
        structures: Sequence[str] | None = None,
        quality: str = "fast",
        probabilities: bool = False,
        settings: Mapping[str, object] | None = None,
    ) -> Result:
        """Segment one scan.

        Args:
            scan: A file, a DICOM series' folder or files, a list of its channels' files, a nibabel or SimpleITK image,
                or an array. An array is a 2D image (H, W) or (H, W, C) or, given `spacing_mm` or `affine`, a volume
                (X, Y, Z) or (X, Y, Z, C) in nibabel's order.
            spacing_mm: The voxel size of an array whose orientation is unknown.
            affine: An array's 4 x 4 matrix from voxels to RAS millimetres.
            expert: Use this expert, and skip the router.
            structures: Segment only these.
            quality: "fast", or "best" for test-time augmentation.
            probabilities: Keep each structure's probabilities, for `Result.probability`.
            settings: Overrides of the plan's inference and postprocessing keys, such as `{"threshold": 0.3}`.
        """
        from graftseg.inference.predictor import Predictor
        from graftseg.scans import Scan, read_scan, scan_of_image

        files = _paths(scan)
        loaded = read_scan(files) if files else scan_of_image(scan)
        if loaded is None:
            loaded = Scan.from_array(scan, spacing_mm, affine=affine)  # type: ignore[arg-type]
        elif spacing_mm is not None or affine is not None:
            what = f"{files[0]}: a file" if files else "An image"
            raise DataError(f"{what} has its own geometry. Give spacing_mm or affine only with an array.")
        with self._computing() as cache:
            return Predictor(cache, expert, structures, quality, probabilities, settings).predict(loaded)

    def predict_files(
        self,
        inputs: Location | Sequence[Location],
        out: Location,
        *,
        expert: str | None = None,
        structures: Sequence[str] | None = None,
        format: str | None = None,
        quality: str = "fast",
        probabilities: bool = False,
        preview: bool = False,
        settings: Mapping[str, object] | None = None,
    ) -> list[Outcome]:
        """Segment many scans, and return each one's entry of `manifest.json`.

        A scan that an earlier call has done, with the same model and options, is not done again.

        Args:
            inputs: Scans, or folders of them.
            out: The folder for the masks, `manifest.json` and `volumes.csv`.
            format: "nifti", "png", "slicer", "seg", "rtstruct", or "masks" for a folder with a binary mask for each
                structure. By default, each mask has its scan's format.
            probabilities: Also write each structure's probabilities.
            preview: Also write an image of the outlines.

        The other arguments are those of `predict`.
        """
        from graftseg.inference.predictor import Predictor
        from graftseg.outputs.batch import predict_files
        from graftseg.outputs.files import Outputs

        outputs = Outputs(Path(out), format, preview, probabilities)
        with self._computing() as cache:
            predictor = Predictor(cache, expert, structures, quality, probabilities, settings)
            return predict_files(predictor, _paths(inputs), outputs, self._progress)

    def evaluate(
        self,
        data: Location,
        *,
        expert: str | None = None,
        labels: Mapping[int, str] | None = None,
        tolerance_mm: float = 2.0,
    ) -> Evaluation:
        """Score the model's masks against labelled scans.

        Args:
            data: A folder of labelled scans, or a CSV file that lists them.
            expert: Use this expert, and skip the router.
            labels: The names of structures, by their values in the masks.
            tolerance_mm: The tolerance of surface Dice. In a 2D image it is in pixels.
        """
        from graftseg.datasets import open_dataset
        from graftseg.evaluation.scoring import evaluate_model
        from graftseg.inference.predictor import Predictor

        with self._computing() as cache:
            dataset = open_dataset(Path(data), labels, cache.compute.threads)
            return evaluate_model(Predictor(cache, expert), dataset, tolerance_mm, self._progress)

    def report(
        self, out: Location, data: Location | Sequence[Location] = (), *, labels: Mapping[int, str] | None = None
    ) -> int:
        """Write one HTML file about the model, and return the number of cases that got no mask.

        Args:
            out: The file to write.
            data: Data sets, labelled or not, on which to show the model. Without any, the file holds no scan's pixels.
            labels: The names of structures, by their values in the masks.
        """
        from graftseg.report import write_report

        with open_for_reading(self.folder) as model:
            return write_report(Path(out), model, _paths(data), labels or {}, self._computing, self._progress)

    def _train(self, request: Request, callback: ProgressCallback | None, cancel: threading.Event | None) -> Expert:
        from graftseg.store.writing import writing
        from graftseg.training.pipeline import train_expert
        from graftseg.training.supervised import train_as_worker

        if cancel and self._processes.size > 1:
            raise GraftsegError("A run under torchrun cannot be cancelled. Leave `cancel` out, and stop torchrun.")
        if not self._processes.is_main:
            with self._compute.in_use():
                return train_as_worker(self._compute)
        with (
            self._compute.processes.leading(),
            writing(self.folder) as writer,
            self._computing(writer.draft()) as cache,
        ):
            expert = train_expert(request, cache, writer, Progress(self._progress.quiet, callback, cancel))
        return self._processes.broadcast(expert)

    @cached_property
    def _compute(self) -> Compute:
        from graftseg.runtime.devices import Compute

        return Compute.choose(self._device, self._threads, self._processes)

    @contextmanager
    def _computing(self, model: Snapshot | None = None) -> Iterator[ModelCache]:
        """Give one call its own snapshot of the model, with the networks that earlier calls have loaded."""
        from graftseg.networks.cache import ModelCache

        with ExitStack() as stack:
            earlier = self._cache.model if self._cache else None
            model = model or stack.enter_context(open_for_reading(self.folder, earlier))
            with self._lock:
                self._cache = (self._cache or ModelCache(model, self._compute)).of(replace(model, held={}))
                cache = self._cache.of(model)
            cache.evict_unused()
            with cache.compute.in_use():
                yield cache


def check(data: Location, *, labels: Mapping[int, str] | None = None) -> Survey:
    """Describe a data set, and list every problem in it. Bad data raises nothing.

    Args:
        data: A folder of labelled scans, or a CSV file that lists them.
        labels: The names of structures, by their values in the masks.
    """
    from graftseg import datasets

    return datasets.check(Path(data), labels)


def evaluate_masks(
    masks: Location,
    data: Location,
    *,
    labels: Mapping[int, str] | None = None,
    tolerance_mm: float = 2.0,
    quiet: bool = False,
) -> Evaluation:
    """Score masks that any tool has made against labelled scans.

    Args:
        masks: A folder with a mask for each case.
        quiet: Write no progress to standard error.

    The other arguments are those of `Model.evaluate`.
    """
    from graftseg.datasets import open_dataset
    from graftseg.evaluation import scoring

    if not Path(masks).is_dir():
        raise GraftsegError(f"{masks}: no such folder. Give a model, or a folder of masks.")
    return scoring.evaluate_masks(Path(masks), open_dataset(Path(data), labels), tolerance_mm, Progress(quiet))


def _path(given: Location | None) -> Path | None:
    return None if given is None else Path(given)


def _paths(given: object) -> list[Path]:
    """The paths, if one path or a list of them was given."""
    items = given if isinstance(given, list | tuple) else [given]
    return [Path(item) for item in items if isinstance(item, str | PathLike)]
