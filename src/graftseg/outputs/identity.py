"""Recognising an input across runs, by its content and by its location."""

import os
from dataclasses import dataclass
from functools import cached_property

from graftseg.datasets import Input
from graftseg.runtime.files import digest, file_sha256
from graftseg.scans import Series, files_of, path_of


@dataclass(frozen=True, eq=False)
class Identity:
    """The digests of one input. Each is computed once, when it is first needed."""

    item: Input

    @cached_property
    def input_sha256(self) -> str | None:
        """The digest of the content. Copying changes a file's time, and some edits keep both its time and its size."""
        try:
            return digest([file_sha256(path) for source in self.item.paths for path in files_of(source)])
        except OSError:
            return None  # the error is reported when the scan is read

    @cached_property
    def location_sha256(self) -> str:
        """The digest of the absolute path and, for DICOM, of the series.

        The path itself is not stored, since the folders above an input may be named after its patient.
        """
        source = self.item.paths[0]
        return digest([os.path.realpath(path_of(source)), source.first.series if isinstance(source, Series) else ""])

    @property
    def path(self) -> str:
        """The path as it was given."""
        return str(path_of(self.item.paths[0]))

    @property
    def series(self) -> int | None:
        source = self.item.paths[0]
        return source.first.series_number if isinstance(source, Series) else None

    def fields(self) -> dict[str, object]:
        """Return the fields of an `Outcome` that describe its input."""
        return {
            "input": self.path,
            "series": self.series,
            "input_sha256": self.input_sha256,
            "location_sha256": self.location_sha256,
        }
