"""Read the cases that a CSV file lists, in any of the forms in which spreadsheets save it."""

import csv
import io
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from graftseg.datasets.cases import Case
from graftseg.datasets.filenames import IMAGE_WORDS, MASK_WORDS, channel_of, file_key, without_word
from graftseg.datasets.references import match_references
from graftseg.labels.names import name_key
from graftseg.runtime.errors import DataError, collecting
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
    """The index of each column. `labels` maps a label column to its structure's name, or to "" for a label map."""

    images: list[int] = field(default_factory=list)
    labels: dict[int, str] = field(default_factory=dict)
    patient: int | None = None
    name: int | None = None

    @classmethod
    def of(cls, header: list[str]) -> _Columns:
        columns = cls()
        for index, title in enumerate(header):
            key = name_key(title)
            if _IMAGE_COLUMN.fullmatch(key):
                columns.images.append(index)
            elif _LABEL_COLUMN.fullmatch(key):
                columns.labels[index] = title.partition(":")[2].strip()
            elif _PATIENT_COLUMN.fullmatch(key) and columns.patient is None:
                columns.patient = index
            elif _NAME_COLUMN.fullmatch(key):
                columns.name = index
        return columns


def is_case_list(path: Path) -> bool:
    """Return whether a table has image and label columns, unlike one that only describes the cases."""
    return _table(path) is not None


def read_case_list(path: Path, problems: list[str], with_labels: bool = True) -> list[Case]:
    """Return the cases of the list. Faulty rows are reported in `problems`."""
    table = _table(path, with_labels)
    if table is None:
        raise DataError(f"{path}: no row names the columns. Begin the list with: image,label,patient")
    columns, rows = table
    if len(columns.labels) > 1 and not all(columns.labels.values()):
        raise DataError(f"{path}: it has several label columns. Keep one, or title each as in label:liver.")
    cases = []
    for line, cells in rows:
        with collecting(problems, prefix=f"{path}, line {line}: "):
            cases.append(_case(cells, columns, path.parent))
    if not rows:
        problems.append(f"{path}: no case is listed under the header.")
    return cases if columns.name is not None else _disambiguated(cases)


def listed_path(text: str, folder: Path) -> Path:
    """Resolve a listed path, which is relative to the list's folder and may have the backslashes of Windows."""
    text = text.replace("\\", "/")
    # An accent can be spelled in two ways, and macOS and spreadsheets do not agree on one.
    spellings = [folder / text, *(folder / unicodedata.normalize(form, text) for form in ("NFC", "NFD"))]
    return next(filter(Path.exists, spellings), spellings[0])


def with_series(case: Case) -> Case:
    """Replace a listed case's DICOM paths by series. Of several series in an image's folder, take the labelled one."""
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
    """Return the columns and the numbered rows. The header is the first row that names the required columns."""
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
    masks = {index: name for index, name in columns.labels.items() if cells.get(index)}
    empty = [] if all(cells.get(index) for index in columns.images) else ["image"]
    empty += [] if masks or not columns.labels else ["label"]
    empty += [] if columns.patient is None or cells.get(columns.patient) else ["patient"]
    if empty:
        raise DataError(f"no {' or '.join(empty)} is given. Fill it in, or remove the row.")
    images = tuple(listed_path(cells[index], folder) for index in columns.images)
    labels = tuple(listed_path(cells[index], folder) for index in masks)
    if missing := [path for path in images + labels if not path.exists()]:
        raise DataError([f"{path} does not exist. Paths start from the list's folder." for path in missing])
    names = tuple(name for name in masks.values() if name)
    sources: tuple[Source, ...] = labels
    has_given_names = bool(names)
    if labels and not names and labels[0].is_dir():
        sources = tuple(list_scans(labels[0]))
        if not sources:
            raise DataError("its label folder holds no mask. Add them, or remove the row.")
        if any(isinstance(each, Series) and each.has_segments for each in sources):  # Skip the images beside them.
            sources = tuple(each for each in sources if not isinstance(each, Series) or each.has_segments)
        is_series = isinstance(sources[0], Series) and sources[0].path == labels[0]
        if len(sources) > 1 or not is_series:  # Otherwise the files are the slices of one label map.
            names = tuple(without_word(stem(path), MASK_WORDS) for path in sources)
    name = cells.get(columns.name, "") if columns.name is not None else ""
    patient = cells[columns.patient] if columns.patient is not None else ""
    patient = " ".join(unicodedata.normalize("NFC", patient).split())
    case = with_series(Case(name, images, sources, patient, names, has_given_names=has_given_names))
    return replace(case, name=name or default_name(case.images, case.labels))


def default_name(images: tuple[Source, ...], labels: tuple[Source, ...]) -> str:
    """Return the first image's stem, without a channel number that its mask does not carry."""
    name = stem(images[0])
    numbered = channel_of(name)
    return numbered[0] if numbered and numbered[1] == 0 and not any(name in stem(each) for each in labels[:1]) else name


def _disambiguated(cases: list[Case]) -> list[Case]:
    """If case names repeat, as with a folder per case, prefix them with the folders in which their paths differ."""
    if max(Counter(file_key(case.name) for case in cases).values(), default=1) == 1:
        return cases
    shared = set.intersection(*(set(case.images[0].parent.parts) for case in cases))
    return [
        replace(case, name="_".join([*(p for p in case.images[0].parent.parts if p not in shared), case.name]))
        for case in cases
    ]
