"""What tells one input from another across runs: its content, and where it lies."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from graftseg.datasets import Input
from graftseg.runtime.files import file_sha256
from graftseg.scans import Series, files_of, path_of


@dataclass(frozen=True, eq=False)
class Identity:
    """Each digest is computed once, when it is first needed."""

    item: Input

    @cached_property
    def input_sha256(self) -> str | None:
        """By content, since copying changes a file's time, and some edits keep both that and its size."""
        try:
            return _sha256(file_sha256(path) for source in self.item.paths for path in files_of(source))
        except OSError:
            return None  # reading the scan reports it

    @cached_property
    def location_sha256(self) -> str:
        """The same from any working directory. Another DICOM series in the same folder has another.

        A digest, since the folders above an input may be named after its patient.
        """
        source = self.item.paths[0]
        return _sha256([os.path.realpath(path_of(source)), source.first.series if isinstance(source, Series) else ""])

    @property
    def path(self) -> str:
        """As it was given."""
        return str(path_of(self.item.paths[0]))

    @property
    def series(self) -> int | None:
        source = self.item.paths[0]
        return source.first.series_number if isinstance(source, Series) else None

    def fields(self) -> dict[str, object]:
        """Those of an `Outcome` that describe its input."""
        return {
            "input": self.path,
            "series": self.series,
            "input_sha256": self.input_sha256,
            "location_sha256": self.location_sha256,
        }


def _sha256(parts: Iterable[str]) -> str:
    return hashlib.sha256(ascii(list(parts)).encode()).hexdigest()
