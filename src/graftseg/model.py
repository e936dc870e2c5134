"""The public API. Torch is imported by the first call that computes, so that the others answer at once."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graftseg.config.budget import Budget
from graftseg.runtime.errors import DataError, GraftsegError
from graftseg.runtime.processes import ALONE, Team
from graftseg.runtime.progress import Progress
from graftseg.store.folder import Snapshot, is_model
from graftseg.store.summary import summarise

if TYPE_CHECKING:
    from nibabel.spatialimages import SpatialImage
    from numpy.typing import ArrayLike
    from SimpleITK import Image

    from graftseg.datasets import Survey
    from graftseg.inference.result import Result
    from graftseg.metrics import Evaluation
    from graftseg.networks.cache import Library
    from graftseg.outputs.manifest import Outcome
    from graftseg.runtime.devices import Compute
    from graftseg.sharing import Forgotten, Imported
    from graftseg.store.records import Expert

Location = str | PathLike[str]


class Model:
    """A model folder, which its first expert creates.

    `device` is "cpu", "cuda" or "cuda:N", and `threads` limits the cores. `quiet` silences the progress
    that long work writes to standard error. Bad input raises `GraftsegError`, and changes nothing.

    With `distributed`, the processes that `torchrun` started share the work of `learn` and `predict_files`. Each
    of them must then make the same calls.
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
        self.folder, self._team = Path(folder), Team.launched() if distributed else ALONE
        self._device, self._threads, self._progress = device, threads, Progress(quiet or not self._team.is_leader)
        self._library: Library | None = None

    def __repr__(self) -> str:
        return f"Model({str(self.folder)!r})"

    @property
    def experts(self) -> list[str]:
        """The experts' names, oldest first."""
        return [expert.name for expert in Snapshot.open(self.folder).experts] if is_model(self.folder) else []

    def info(self) -> dict[str, Any]:
        """Families, structures and experts, as values that JSON can hold."""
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
        started: float | None = None,
    ) -> Expert:
        """Add an expert for the labelled scans in `data`, and return its record.

        `minutes` is the wall time of the whole call, counted from `started` (a `time.monotonic()`) if that
        is given. `steps` with `seed` repeats exactly. `labels` names structures by their value in the masks.
        A run that learned nothing raises `GraftsegError` and is not stored, unless `force`.
        """
        budget = Budget(minutes, steps, started or time.monotonic())
        _check_seed(seed)
        from graftseg.store.writing import writing
        from graftseg.training.assignment import follow
        from graftseg.training.learning import Lesson, learn

        lesson = Lesson(Path(data), name, budget, _path(recipe), extends, replaces, labels or {}, seed, force)
        if not self._team.is_leader:
            with self._compute.in_use():
                return follow(self._compute)
        with self._compute.team.leading(), writing(self.folder) as writer, self._computing(writer.model) as library:
            expert = learn(lesson, library, writer, self._progress)
        return self._team.send(expert)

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
        started: float | None = None,
    ) -> Expert:
        """Add an expert for the unlabelled scans in `target`, and return its record, with the signs in `adaptation`.

        It learns from the labelled scans in `source` or, where those are gone, `from_expert` alone. One that did not
        work raises `GraftsegError`, and is not stored. The other options are `learn`'s.
        """
        budget = Budget(minutes, steps, started or time.monotonic())
        _check_seed(seed)
        if self._team.size > 1:
            raise GraftsegError("`adapt` runs in one process. Start it without torchrun.")
        if (source is None) == (from_expert is None):
            raise GraftsegError("Give --source with labelled scans, or --from with an expert, but not both.")
        if labels and source is None:
            raise GraftsegError("--label names the labels of --source. With --from, structures keep their names.")
        from graftseg.store.writing import writing
        from graftseg.training.adaptation.adapting import Request, adapt

        request = Request(
            _path(source), from_expert, Path(target), name, budget, _path(recipe), replaces, labels or {}, seed
        )
        with writing(self.folder) as writer, self._computing(writer.model) as library:
            return adapt(request, library, writer, self._progress)

    def export(
        self, expert: str, out: Location, *, format: str = "graft", licence: str | None = None
    ) -> dict[str, Any]:
        """Write one expert to a file, and return its card.

        "graft" is for another model to import, with the experts that it depends on. "onnx" is its merged network,
        with a JSON file beside it that describes the steps before and after. `licence` is stated on the card.
        """
        from graftseg.sharing import export

        return export(Snapshot.open(self.folder), expert, Path(out), format, licence)

    def import_expert(self, file: Location, *, name: str | None = None, extends: str | None = None) -> Imported:
        """Add the expert in an exported file, under any `name`, and to the family of any expert that it `extends`.

        Earlier masks stay as they were.
        """
        from graftseg.sharing import import_file
        from graftseg.store.writing import writing

        with writing(self.folder) as writer:
            return import_file(Path(file), name, writer, self._progress, extends)

    def forget(self, expert: str) -> Forgotten:
        """Remove an expert. One that others depend on raises `GraftsegError`, which names them."""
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
    ) -> Result:
        """Segment one scan: a file, a DICOM series' folder or files, a list of its channels' files, a nibabel or
        SimpleITK image, or an array.

        An array is a picture (H, W) or (H, W, C) or, given `spacing_mm` or `affine`, a volume (X, Y, Z) or
        (X, Y, Z, C) in nibabel's order. `expert` bypasses the router, and `structures` limits the map. The `quality`
        "best" averages several looks at the scan. With `probabilities`, the result has `probability(name)`.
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
        with self._computing() as library:
            return Predictor(library, expert, structures, quality, probabilities).predict(loaded)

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
    ) -> list[Outcome]:
        """Write a label map for every scan in these files and folders, `manifest.json` and `volumes.csv` into `out`.

        `format` is "nifti", "png", "slicer", "seg", "rtstruct", or "masks": a folder with a binary mask for each
        structure. Scans that an earlier call has done, with the same model and options, are not done again.
        `probabilities` and `preview` add a folder of each.
        """
        from graftseg.inference.predictor import Predictor
        from graftseg.outputs.batch import predict_files
        from graftseg.outputs.files import Outputs

        outputs = Outputs(Path(out), format, preview, probabilities)
        with self._computing() as library:
            predictor = Predictor(library, expert, structures, quality, probabilities)
            return predict_files(predictor, _paths(inputs), outputs, self._progress)

    def evaluate(
        self,
        data: Location,
        *,
        expert: str | None = None,
        labels: Mapping[int, str] | None = None,
        tolerance_mm: float = 2.0,
    ) -> Evaluation:
        """Score the model's masks against the labels in `data`. `tolerance_mm` is surface Dice's."""
        from graftseg.datasets import open_dataset
        from graftseg.evaluation.scoring import evaluate_model
        from graftseg.inference.predictor import Predictor

        with self._computing() as library:
            dataset = open_dataset(Path(data), labels, library.compute.threads)
            return evaluate_model(Predictor(library, expert), dataset, tolerance_mm, self._progress)

    def report(
        self, out: Location, data: Location | Sequence[Location] = (), *, labels: Mapping[int, str] | None = None
    ) -> int:
        """Write one HTML file about the model and, if any is given, how it does on each set in `data`.

        A set may be labelled or not. Without data the file holds no pixel of any scan. `labels` names
        structures by their value in the masks. Returns the number of cases that got no mask.
        """
        from graftseg.report import write_report

        model = Snapshot.open(self.folder)
        return write_report(Path(out), model, _paths(data), labels or {}, self._computing, self._progress)

    @cached_property
    def _compute(self) -> Compute:
        from graftseg.runtime.devices import Compute

        return Compute.choose(self._device, self._threads, self._team)

    @contextmanager
    def _computing(self, model: Snapshot | None = None) -> Iterator[Library]:
        """The model as it stands now, with whatever networks earlier calls have loaded."""
        from graftseg.networks.cache import Library

        model = model or Snapshot.open(self.folder, self._library.model if self._library else None)
        self._library = self._library or Library(model, self._compute)
        self._library.model = model
        with self._library.compute.in_use():
            yield self._library


def check(data: Location, *, labels: Mapping[int, str] | None = None) -> Survey:
    """What a data set holds, and every problem in it. Bad data raises nothing."""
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
    """Score a folder of masks, which any tool may have made, against the labels in `data`."""
    from graftseg.datasets import open_dataset

    pass

    from graftseg.evaluation import scoring

    if not Path(masks).is_dir():
        raise GraftsegError(f"{masks}: no such folder. Give a model, or a folder of masks.")
    return scoring.evaluate_masks(Path(masks), open_dataset(Path(data), labels), tolerance_mm, Progress(quiet))


def _check_seed(seed: int) -> None:
    if not 0 <= seed < 2**63:
        raise GraftsegError(f"--seed is {seed}. Give a whole number from 0 to {2**63 - 1}.")


def _path(given: Location | None) -> Path | None:
    return None if given is None else Path(given)


def _paths(given: object) -> list[Path]:
    """The paths, if one path or a list of them was given."""
    items = given if isinstance(given, list | tuple) else [given]
    return [Path(item) for item in items if isinstance(item, str | PathLike)]
