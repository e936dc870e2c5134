"""What `predict` writes for one scan: a label map, a file of segments, or a folder of binary masks."""

import hashlib
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from graftseg.datasets import Input
from graftseg.errors import DataError, GraftsegError
from graftseg.inference.manifest import MANIFEST
from graftseg.inference.result import Result
from graftseg.inference.volumes import VOLUMES
from graftseg.scans import Scan, is_scan_name, label_suffix, write_labels
from graftseg.scans.writing import FORMAT_ENDINGS, PARTIAL, check_writable

FORMATS = (*FORMAT_ENDINGS, "masks")

_LONGEST_NAME = 48  # characters, of up to four bytes each
_RESERVED = re.compile(r"con|prn|aux|nul|(com|lpt)\d", re.IGNORECASE)  # devices, to Windows


class Outputs:
    """Paths are relative to `folder`."""

    def __init__(self, folder: Path, form: str | None) -> None:
        if form not in (None, *FORMATS):
            raise GraftsegError(f"--format is '{form}'. Give one of {', '.join(FORMATS)}, or leave it out.")
        self.folder, self.form, self._has_masks = folder, form, form == "masks"

    def name(self, item: Input) -> str:
        if not self._has_masks:
            return item.name + (FORMAT_ENDINGS[self.form] if self.form else label_suffix(item.paths[0]))
        is_usable = item.name.strip(". ") and item.name.casefold() not in (MANIFEST, VOLUMES)
        return item.name if is_usable else f"_{item.paths[0].name}"

    def check(self, scan: Scan, item: Input) -> None:
        """Refuse a scan that the format cannot hold, before time goes into segmenting it."""
        if not self._has_masks:
            check_writable(scan, self.folder / self.name(item))

    def write(self, result: Result, item: Input) -> dict[str, str]:
        """In place of an earlier output, once it is whole. Returns each structure's file, where they have one each."""
        target, suffix = self.folder / self.name(item), label_suffix(item.paths[0])
        if not self._has_masks:
            result.save(target)
            return {}
        files = {name: stem + suffix for name, stem in file_stems(result.labels.values()).items()}
        try:
            with TemporaryDirectory(PARTIAL, ".", self.folder) as staging:
                for name, file in files.items():
                    write_labels(result.layer(name), result.scan, Path(staging, file))
                self.remove(target.name)
                target.mkdir(exist_ok=True)
                for file in files.values():
                    Path(staging, file).replace(target / file)
        except OSError as error:
            raise DataError(f"{target}: cannot be written ({error.strerror}).") from error
        return {name: f"{target.name}/{file}" for name, file in files.items()}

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
        """A file's, or that of a folder's names and contents."""
        path = self.folder / name
        if not path.is_dir():
            return hashlib.sha256(path.read_bytes()).hexdigest()
        entries = sorted(entry.name for entry in path.iterdir() if not entry.name.startswith("."))
        return hashlib.sha256(ascii([(e, self.checksum(f"{name}/{e}")) for e in entries]).encode()).hexdigest()


def file_stems(names: Iterable[str]) -> dict[str, str]:
    """For each name, a stem that is no path on any system, and no other name's even where case is ignored."""
    stems: dict[str, str] = {}
    for name in names:
        stem = re.sub(r"[^\w-]+", "_", name).strip("_-")[:_LONGEST_NAME] or "structure"
        while _RESERVED.fullmatch(stem) or stem.casefold() in map(str.casefold, stems.values()):
            stem += "_"
        stems[name] = stem
    return stems
