"""Check a data set in one pass, which finds every problem and describes the contents."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from graftseg.datasets.cases import Case, Labels
from graftseg.datasets.dataset import Dataset, gather, no_labelled_voxel
from graftseg.datasets.splits import SPLITS_FILE, has_given_split, split
from graftseg.datasets.structures import Structure
from graftseg.datasets.threads import read_each
from graftseg.labels.runs import distinct
from graftseg.runtime.errors import DataError, collecting
from graftseg.scans import Geometry, Scan

Visit = Callable[[Case, Scan, Labels], object]
RGB_CHANNELS = 3


@dataclass(frozen=True)
class Survey:
    """A description of a data set. The figures cover the cases that could be read.

    `dataset` is None if no layout was found. Ranges are (least, greatest), each in Z, Y, X, and 2D images have no
    spacing. `cases_by_structure` has, for each of `dataset.structures`, the cases that label it.
    """

    dataset: Dataset | None
    problems: tuple[str, ...]
    notes: tuple[str, ...] = ()
    case_count: int = 0
    patient_count: int = 0
    channels: int = 0
    is_2d: bool = False
    shape_range: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    spacing_range_mm: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    cases_by_structure: tuple[tuple[Case, ...], ...] = field(default=(), repr=False)

    @property
    def cases_per_structure(self) -> tuple[int, ...]:
        return tuple(map(len, self.cases_by_structure))


@dataclass(frozen=True)
class _Summary:
    """The facts about a case that are kept after its pixels are freed."""

    case: Case
    geometry: Geometry
    is_2d: bool
    channels: int
    present: set[Structure]
    fills_corners: bool
    has_ignored: bool

    @property
    def kind(self) -> str:
        """A description that is equal for cases that can be learned together."""
        if self.is_2d and len(self.case.images) == 1:
            return "a grey or colour 2D image"
        plural = "s" if self.channels > 1 else ""
        return f"a {'2D image' if self.is_2d else 'volume'} of {self.channels} channel{plural}"


def check(path: Path, names: Mapping[int, str] | None = None, visit: Visit | None = None, threads: int = 2) -> Survey:
    """Open and survey a data set. Problems of the layout and of the files are returned in one list, not raised."""
    problems: list[str] = []
    dataset = gather(path, names or {}, threads, problems)
    if dataset is None:
        return Survey(None, tuple(problems))
    found = survey(dataset, visit, threads)
    notes = list(found.notes)
    if not problems:  # Otherwise cases are missing from the set, and the split would be blamed for it.
        with collecting(problems):
            parts = split(dataset)
            if unused := len(dataset.cases) - len(parts.train) - len(parts.validation):
                notes.append(f"Fold 0 of {SPLITS_FILE} leaves out {unused} of the cases: not used.")
            training = set(parts.train)
            notes += [
                f"No training case in {SPLITS_FILE} labels {structure}, so `learn` leaves it out."
                for structure, cases in zip(dataset.structures, found.cases_by_structure, strict=False)
                if cases and training.isdisjoint(cases) and has_given_split(dataset)
            ]
    return replace(found, problems=tuple(dict.fromkeys([*problems, *found.problems])), notes=tuple(notes))


def survey(
    dataset: Dataset, visit: Visit | None = None, threads: int = 2, enough: Callable[[], bool] | None = None
) -> Survey:
    """Load every case once, and describe the data set.

    `visit` is called with each valid case, in order and on the calling thread. `enough` is called after each valid
    case, and ends the pass early by returning true.
    """

    def load(case: Case) -> tuple[_Summary, Scan, Labels]:
        scan, labels = dataset.load(case)
        present = dataset.structures_in(distinct(labels.values))
        fills_corners = bool(labels.values[:, [0, 0, -1, -1], [0, -1, 0, -1]].all())
        has_ignored = labels.ignored is not None
        summary = _Summary(case, scan.geometry, scan.is_2d, len(scan.pixels), present, fills_corners, has_ignored)
        return summary, scan, labels

    problems: list[str] = []
    summaries: list[_Summary] = []
    for loaded in read_each(load, dataset.cases, threads):
        if isinstance(loaded, DataError):
            problems.extend(loaded.problems)
            continue
        summary, scan, labels = loaded
        if not _fits_declaration(summary, dataset.channel_names):
            problems.append(
                f"{summary.case.images[0]}: this is {summary.kind}, but dataset.json declares "
                f"{len(dataset.channel_names)} ({', '.join(dataset.channel_names)}). Give it those channels."
            )
            continue
        summaries.append(summary)
        if visit and summary.kind == summaries[0].kind:
            visit(summary.case, scan, labels)
        if enough and enough():
            break
    return _described(dataset, summaries, problems) if summaries else Survey(dataset, tuple(problems))


def _fits_declaration(summary: _Summary, channel_names: tuple[str, ...]) -> bool:
    if summary.is_2d and len(summary.case.images) == 1:
        return len(channel_names) in (0, 1, RGB_CHANNELS, RGB_CHANNELS + 1)
    return len(channel_names) in (0, summary.channels, len(summary.case.images))


def _described(dataset: Dataset, summaries: Sequence[_Summary], problems: list[str]) -> Survey:
    usual = Counter(summary.kind for summary in summaries).most_common(1)[0][0]
    problems.extend(
        f"{summary.case.images[0]}: this is {summary.kind}, but the usual case here is {usual}. "
        "Make them alike, or learn them as two data sets."
        for summary in summaries
        if summary.kind != usual
    )
    alike = [summary for summary in summaries if summary.kind == usual]
    cases_by_structure = tuple(tuple(each.case for each in summaries if s in each.present) for s in dataset.structures)
    if not any(cases_by_structure) and len(summaries) == len(dataset.cases) and dataset.structures:
        problems.append(no_labelled_voxel(dataset.root))
    shapes = list(zip(*(summary.geometry.shape for summary in alike), strict=True))
    spacings = list(zip(*(summary.geometry.spacing_mm for summary in alike), strict=True))
    is_2d = alike[0].is_2d
    return Survey(
        dataset,
        tuple(dict.fromkeys(problems)),
        (*dataset.notes, *_notes(dataset, summaries)),
        case_count=len(summaries),
        patient_count=len({summary.case.patient for summary in summaries}),
        channels=max(summary.channels for summary in alike),
        is_2d=is_2d,
        shape_range=(tuple(map(min, shapes)), tuple(map(max, shapes))),
        spacing_range_mm=None if is_2d else (tuple(map(min, spacings)), tuple(map(max, spacings))),
        cases_by_structure=cases_by_structure,
    )


def _notes(dataset: Dataset, summaries: Sequence[_Summary]) -> list[str]:
    held = set().union(*(summary.present for summary in summaries))
    notes = [f"No case holds {s}. `learn` leaves it out." for s in dataset.structures if s not in held]
    if empty := [summary.case.name for summary in summaries if not summary.present]:
        notes.append(f"Nothing is labelled in {len(empty)} of the cases, such as {empty[0]}.")
    if 2 * sum(summary.fills_corners for summary in summaries) > len(summaries):
        notes.append("Most masks are labelled in all four corners. If that is background, make it 0 (black).")
    if deep := [summary.case.name for summary in summaries if summary.has_ignored and summary.case.label_names]:
        notes.append(
            f"In {len(deep)} of the cases, such as {deep[0]}, voxels lie in too many structures at once, and are "
            "not learned. Learn fewer structures at a time."
        )
    if len(dataset.structures) > 1:
        notes += [f"Colour {s.colour} is label {s.value}." for s in dataset.structures if s.colour]
    return notes
