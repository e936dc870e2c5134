"""The `report` command from top to bottom: check the output path, open the data, analyse it, and write the page."""

import contextlib
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from graftseg.report.case_sets import open_sets
from graftseg.report.content import ReportContent
from graftseg.report.page import render
from graftseg.runtime.errors import GraftsegError
from graftseg.runtime.files import is_replaceable, write_atomically
from graftseg.runtime.progress import Progress
from graftseg.store.folder import Snapshot

if TYPE_CHECKING:
    from graftseg.networks.cache import ModelCache

_HEAD_BYTES = 2**14


def write_report(
    out: Path,
    model: Snapshot,
    data: Sequence[Path],
    labels: Mapping[int, str],
    computing: Callable[[Snapshot], AbstractContextManager[ModelCache]],
    progress: Progress,
) -> int:
    """Write the report, and return the number of cases that got no mask. The page shows them, with the reason."""
    _check_output_path(out, model)
    sets = open_sets(data, model, labels) if data else []
    _refuse_overwriting(out, (file for each in sets for file in each.files), model)
    content = ReportContent()
    if data:
        from graftseg.report.analysis import analyse

        with computing(model) as cache:
            content = analyse(sets, cache, progress)
    write_atomically(_page(model, content), out)
    return sum(len(each.failed) for each in content.sets)


def _check_output_path(out: Path, model: Snapshot) -> None:
    """Raise GraftsegError unless a report can be written here. The check creates no file or folder that lasts."""
    if out.suffix.lower() not in (".html", ".htm"):
        raise GraftsegError(f"{out}: a report is a web page. Give --out a name that ends in .html.")
    if Path(os.path.realpath(out)).is_relative_to(model.folder.resolve()):
        raise GraftsegError(f"{out}: this is inside the model, which holds no reports. Choose another --out.")
    try:
        if out.is_dir():
            raise GraftsegError(f"{out}: this is a folder. Give --out a file's name.")
        tempfile.TemporaryFile(dir=next(folder for folder in out.absolute().parents if os.path.lexists(folder))).close()
    except OSError as error:
        raise GraftsegError(f"{out}: cannot be written ({error.strerror}). Choose another --out.") from error


def _refuse_overwriting(out: Path, inputs: Iterable[Path], model: Snapshot) -> None:
    """Raise GraftsegError if `out` exists, unless it is an earlier report on this model, as its title shows."""
    for file in inputs:
        with contextlib.suppress(OSError):
            if out.samefile(file):
                raise GraftsegError(f"{out}: the report would overwrite this input. Choose another --out.")

    def has_same_title() -> bool:
        with out.open("rb") as file:
            return _title(file.read(_HEAD_BYTES)) == _title(_page(model, ReportContent()))

    if not is_replaceable(out, has_same_title):
        raise GraftsegError(
            f"{out}: this file would be overwritten, and it is no report on this model. "
            "Choose another --out, or remove the file."
        )


def _page(model: Snapshot, content: ReportContent) -> bytes:
    return render(model, content).encode(errors="replace")


def _title(page: bytes) -> bytes | None:
    found = re.search(rb"<title>.*?</title>", page, re.DOTALL)
    return found[0] if found else None
