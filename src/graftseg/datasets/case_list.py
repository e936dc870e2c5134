"""Cases listed in a CSV file, as spreadsheets save it."""

import csv
import io
import os
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from graftseg.datasets.cases import Case
from graftseg.datasets.filenames import IMAGE_WORDS, MASK_WORDS, channel_of, file_key, without_word
from graftseg.datasets.references import match_references
from graftseg.labels.names import name_key
from graftseg.runtime.errors import DataError
from graftseg.runtime.files import regular
from graftseg.scans import Series, Source, stem
from graftseg.scans.listing import gather_series, list_scans, series_in

DELIMITERS = ",;\t"
_FILE = "s?(?:path|file|filename|filepath)?"
_IMAGE_COLUMN = re.compile(rf"(?:{'|'.join(IMAGE_WORDS)}|channel){_FILE}(?:\d+|:.+)?")
_LABEL_COLUMN = re.compile(rf"(?:{'|'.join(MASK_WORDS)}){_FILE}(?::.+)?")
_PATIENT_COLUMN = re.compile(r"(?:patient|subject)(?:id|name|no\.?|number)?")
_NAME_COLUMN = re.compile(r"name|case(?:id|name)?")


@dataclass
class _Columns:
    """Where each field stands. A label column has the name of its structure, or none for a label map."""

    images: list[int] = field(default_factory=list)
    labels: dict[int, str] = field(default_factory=dict)
    patient: int | None = None
    name: int | None = None

    @classmethod
    def of(cls, header: list[str]) -> _Columns:
        columns = cls()
        for place, title in enumerate(header):
            key = name_key(title)
            if _IMAGE_COLUMN.fullmatch(key):
                columns.images.append(place)
            elif _LABEL_COLUMN.fullmatch(key):
                columns.labels[place] = title.partition(":")[2].strip()
            elif _PATIENT_COLUMN.fullmatch(key) and columns.patient is None:
                columns.patient = place
            elif _NAME_COLUMN.fullmatch(key):
                columns.name = place
        return columns


def is_case_list(path: Path) -> bool:
    """Whether a table has image and label columns, unlike one that only describes the cases."""
    return _table(path) is not None


def read_case_list(path: Path, problems: list[str], with_labels: bool = True) -> list[Case]:
    """The cases of the list. Rows that are at fault are added to `problems`."""
    table = _table(path, with_labels)
    if table is None:
        raise DataError(f"{path}: no row names the columns. Begin the list with: image,label,patient")
    columns, rows = table
    if len(columns.labels) > 1 and not all(columns.labels.values()):
        raise DataError(f"{path}: it has several label columns. Keep one, or title each as in label:liver.")
    cases = []
    for line, cells in rows:
        try:
            cases.append(_case(cells, columns, path.parent))
        except DataError as error:
            problems.extend(f"{path}, line {line}: {problem}" for problem in error.problems)
    if not rows:
        problems.append(f"{path}: no case is listed under the header.")
    return cases if columns.name is not None else _told_apart(cases)


def listed_path(text: str, folder: Path) -> Path:
    """A path as a list gives it: relative to the list's folder, perhaps with the slashes of Windows."""
    text = text.replace("\\", "/")
    # An accent can be spelled in two ways, and macOS and spreadsheets do not agree on one.
    spellings = [folder / text, *(folder / unicodedata.normalize(form, text) for form in ("NFC", "NFD"))]
    return next(filter(os.path.exists, spellings), spellings[0])


def with_series(case: Case) -> Case:
    """A listed case with DICOM opened. Of several series in an image's folder, it takes the one that is labelled."""
    labels = tuple(map(_opened, case.labels))
    images = []
    for image in case.images:
        found = series_in(image) if isinstance(image, Path) and image.is_dir() else []
        labelled = list(match_references(found, labels)) if len(found) > 1 else found
        images.append(labelled[0] if len(labelled) == 1 else _opened(image))
    return replace(case, images=tuple(images), labels=labels)


def _opened(source: Source) -> Source:
    return next(iter(gather_series([source])), source)


def _table(path: Path, with_labels: bool = True) -> tuple[_Columns, list[tuple[int, dict[int, str]]]] | None:
    """The header is the first row that names the columns that are needed; it shows the delimiter."""
    try:
        text = regular(path).read_text(encoding="utf-8-sig")
        for delimiter in DELIMITERS:
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            for header in reader:
                columns = _Columns.of(header)
                columns = columns if with_labels else replace(columns, labels={})
                if columns.images and (columns.labels or not with_labels):
                    rows = ((reader.line_num, row) for row in reader if "".join(row).strip() and row != header)
                    return columns, [(line, dict(enumerate(map(str.strip, row)))) for line, row in rows]
    except UnicodeError as error:
        raise DataError(f'{path}: it is not UTF-8 text. Save it as "CSV UTF-8".') from error
    except (OSError, csv.Error) as error:
        raise DataError(f"{path}: cannot be read ({error}).") from error
    return None


def _case(cells: dict[int, str], columns: _Columns, folder: Path) -> Case:
    masks = {place: name for place, name in columns.labels.items() if cells.get(place)}
    empty = [] if all(cells.get(place) for place in columns.images) else ["image"]
    empty += [] if masks or not columns.labels else ["label"]
    empty += [] if columns.patient is None or cells.get(columns.patient) else ["patient"]
    if empty:
        raise DataError(f"no {' or '.join(empty)} is given. Fill it in, or remove the row.")
    images = tuple(listed_path(cells[place], folder) for place in columns.images)
    labels = tuple(listed_path(cells[place], folder) for place in masks)
    if missing := [path for path in images + labels if not os.path.exists(path)]:  # noqa: PTH110 (never raises)
        raise DataError([f"{path} does not exist. Paths start from the list's folder." for path in missing])
    names = tuple(name for name in masks.values() if name)
    sources: tuple[Source, ...] = labels
    is_titled = bool(names)
    if labels and not is_titled and labels[0].is_dir():
        sources = tuple(list_scans(labels[0]))
        if not sources:
            raise DataError("its label folder holds no mask. Add them, or remove the row.")
        if any(isinstance(each, Series) and each.has_segments for each in sources):  # beside them lie their images
            sources = tuple(each for each in sources if not isinstance(each, Series) or each.has_segments)
        is_series = isinstance(sources[0], Series) and sources[0].path == labels[0]
        if len(sources) > 1 or not is_series:  # else the slices of one label map
            names = tuple(without_word(stem(path), MASK_WORDS) for path in sources)
    name = cells.get(columns.name, "") if columns.name is not None else ""
    patient = cells[columns.patient] if columns.patient is not None else ""
    patient = " ".join(unicodedata.normalize("NFC", patient).split())
    case = with_series(Case(name, images, sources, patient, names, is_titled=is_titled))
    return replace(case, name=name or default_name(case.images, case.labels))


def default_name(images: tuple[Source, ...], labels: tuple[Source, ...]) -> str:
    """The first image's stem, less a channel number that its mask does not carry."""
    name = stem(images[0])
    numbered = channel_of(name)
    return numbered[0] if numbered and numbered[1] == 0 and not any(name in stem(each) for each in labels[:1]) else name


def _told_apart(cases: list[Case]) -> list[Case]:
    """Where stems repeat, as with a folder per case, the folders in which the paths differ join the names."""
    if max(Counter(file_key(case.name) for case in cases).values(), default=1) == 1:
        return cases
    shared = set.intersection(*(set(case.images[0].parent.parts) for case in cases))
    return [
        replace(case, name="_".join([*(p for p in case.images[0].parent.parts if p not in shared), case.name]))
        for case in cases
    ]
