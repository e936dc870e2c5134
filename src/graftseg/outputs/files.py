"""The files that `predict` writes for one scan: its masks in some format, and perhaps a preview and probabilities."""

import itertools
import re
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from graftseg.datasets import Input
from graftseg.datasets.predictions import PREVIEWS, PROBABILITIES, REPLACED
from graftseg.inference.result import Result
from graftseg.outputs.manifest import MANIFEST
from graftseg.outputs.volumes import VOLUMES
from graftseg.runtime.errors import DataError, GraftsegError
from graftseg.runtime.files import PARTIAL, digest, file_sha256, write_atomically
from graftseg.scans import Scan, is_scan_name, label_suffix, write_labels
from graftseg.scans.writing import FORMAT_ENDINGS, check_writable, write_probabilities

FORMATS = (*FORMAT_ENDINGS, "masks")

_OWN_NAMES = (MANIFEST, VOLUMES, PREVIEWS, PROBABILITIES, REPLACED)
_LONGEST_NAME = 48  # characters, of up to four bytes each
_RESERVED = re.compile(r"con|prn|aux|nul|(com|lpt)\d", re.IGNORECASE)  # Windows takes these for devices


class Outputs:
    """An output folder, and the kinds of file that a run writes to it. All names are relative to `folder`."""

    def __init__(self, folder: Path, form: str | None, preview: bool = False, probabilities: bool = False) -> None:
        if form not in (None, *FORMATS):
            raise GraftsegError(f"--format is '{form}'. Give one of {', '.join(FORMATS)}, or leave it out.")
        self.folder, self.form, self._has_masks = folder, form, form == "masks"
        self.wanted = True, preview, probabilities

    def names(self, item: Input) -> tuple[str, str, str]:
        """Return the names that an input's mask, preview and probabilities would have."""
        is_usable = item.name.strip(". ") and item.name.casefold() not in _OWN_NAMES
        own_folder = item.name if is_usable else f"_{item.paths[0].name}"
        mask = own_folder if self._has_masks else item.name + self._suffix(item)
        return mask, f"{PREVIEWS}/{item.name}.png", f"{PROBABILITIES}/{own_folder}"

    def _suffix(self, item: Input) -> str:
        return FORMAT_ENDINGS.get(self.form or "") or label_suffix(item.paths[0])

    def asked(self, item: Input) -> list[str]:
        """Return those of the input's `names` that this run writes."""
        return list(itertools.compress(self.names(item), self.wanted))

    def check(self, scan: Scan, item: Input) -> None:
        """Refuse a scan that the format cannot hold, before time goes into segmenting it."""
        if not self._has_masks:
            check_writable(scan, self.folder / self.names(item)[0])

    def write(self, result: Result, item: Input, extras: Container[str]) -> dict[str, str]:
        """Write the mask and these `extras` atomically. Return each structure's file, if the format has one each."""
        (mask, preview, probabilities), scan = self.names(item), result.scan
        if preview in extras:
            write_atomically(result.preview_png(), self.folder / preview)
        if probabilities in extras:
            suffix = ".png" if scan.is_2d and len(scan.frames()) == 1 else ".nii.gz"
            self._write_each(
                result, probabilities, suffix, lambda s, to: write_probabilities(result.probability_bytes(s), scan, to)
            )
        if self._has_masks:
            return self._write_each(
                result, mask, self._suffix(item), lambda s, to: write_labels(result.layer(s), scan, to)
            )
        result.save(self.folder / mask)
        return {}

    def _write_each(self, result: Result, name: str, suffix: str, write: Callable[[str, Path], None]) -> dict[str, str]:
        """Write a folder with a file for each structure, and return the files by structure."""
        target, files = self.folder / name, {s: stem + suffix for s, stem in file_stems(result.labels.values()).items()}
        try:
            with TemporaryDirectory(PARTIAL, ".", self.folder) as staging:
                for structure, file in files.items():
                    write(structure, Path(staging, file))
                target.mkdir(parents=True, exist_ok=True)
                for file in files.values():
                    Path(staging, file).replace(target / file)
        except OSError as error:
            raise DataError(f"{target}: cannot be written ({error.strerror}).") from error
        return {structure: f"{name}/{file}" for structure, file in files.items()}

    def remove(self, name: str) -> None:
        target = self.folder / name
        if not target.is_dir():
            target.unlink(missing_ok=True)
            return
        for file in target.iterdir():
            if is_scan_name(file.name):
                file.unlink()
        with suppress(OSError):  # it may hold a file manager's hidden files
            target.rmdir()

    def checksum(self, name: str) -> str:
        """Return the checksum of a file, or of the names and contents of the masks in a folder."""
        path = self.folder / name
        if not path.is_dir():
            return file_sha256(path)
        entries = sorted(e.name for e in path.iterdir() if is_scan_name(e.name) and not e.name.startswith("."))
        return digest([(entry, self.checksum(f"{name}/{entry}")) for entry in entries])


def file_stems(names: Iterable[str]) -> dict[str, str]:
    """Give each name a file stem that is safe on any system, and unique even where case is ignored."""
    stems: dict[str, str] = {}
    for name in names:
        stem = re.sub(r"[^\w-]+", "_", name).strip("_-")[:_LONGEST_NAME] or "structure"
        while _RESERVED.fullmatch(stem) or stem.casefold() in map(str.casefold, stems.values()):
            stem += "_"
        stems[name] = stem
    return stems
