"""Read and write NRRD volumes, whose header is attached (.nrrd) or detached (.nhdr)."""

import gzip
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graftseg.runtime.errors import DataError
from graftseg.runtime.files import regular
from graftseg.scans import itk
from graftseg.scans.geometry import Affine
from graftseg.scans.limits import MAX_TEXT_HEADER_BYTES
from graftseg.scans.payload import Payload, detached_file
from graftseg.scans.scan import Scan

IO = "NrrdImageIO"
# The format demands this order: the number of axes and the space come before the fields that depend on them.
GRID_FIELDS = (
    *("dimension", "space", "space dimension", "sizes", "space directions", "spacings"),
    *("axis mins", "axis maxs", "centers", "centerings", "kinds", "units", "space units", "space origin"),
)
_GRID_KINDS = {"domain", "space", "time", "???", "none"}
_LINE = re.compile(r"(?!#)(.*?)(:=|: )(.*)")


def read_header(path: Path) -> itk.TextHeader:
    fields, _, length = parse_header(path)
    encoding = fields.get("encoding", "").lower()
    is_compressed = encoding in ("gzip", "gz")
    skips = any(fields.get(name, "0") != "0" for name in ("lineskip", "byteskip"))
    if encoding in ("bzip2", "bz2") or (is_compressed and skips):
        raise DataError(f"{path}: bzip2, and gzip with lines or bytes to skip, are not read. Save it as plain gzip.")
    data, offset = (detached_file(path, fields["datafile"]), 0) if "datafile" in fields else (path, length)
    units = set(re.findall(r'"(.*?)"', fields.get("spaceunits", fields.get("units", "")))[:3]) - {""}
    grid = {name: fields[key] for name in GRID_FIELDS if (key := name.replace(" ", "")) in fields}
    is_scalar = _GRID_KINDS.issuperset(fields.get("kinds", "").lower().split())
    return itk.TextHeader(
        path,
        IO,
        Payload(data, offset, is_compressed),
        is_text=encoding in ("ascii", "text", "txt"),
        unit=", ".join(sorted(units)),
        has_position="spacedirections" in fields,
        grid_fields=grid if is_scalar else {},
    )


def encode(labels: NDArray[Any], like: Scan, path: Path) -> bytes:
    """Encode a label map with the grid fields of the scan's header. Free text is dropped, as it can name a patient."""
    values, affine = like.to_volume(labels)
    if own := itk.own_grid_fields(like, IO, values.shape[3]):
        return _assemble(values, own, {})
    return encode_layers(values, affine, {})


def encode_layers(values: NDArray[Any], affine: Affine, notes: Mapping[str, str]) -> bytes:
    """Encode (I, J, K, N) values. If N is more than 1, it becomes a list axis before the others, as in 3D Slicer."""
    *steps, origin = (f"({','.join(map(repr, vector))})" for vector in itk.lps_vectors(affine))
    lists = int(values.shape[3] > 1)
    values = np.moveaxis(values, 3, 0) if lists else values[..., 0]
    grid = {
        "dimension": str(values.ndim),
        "space": "left-posterior-superior",
        "sizes": " ".join(map(str, values.shape)),
        "space directions": " ".join(["none"] * lists + steps),
        "kinds": " ".join(["list"] * lists + ["domain"] * 3),
        "space origin": origin,
    }
    return _assemble(values, grid, notes)


def _assemble(values: NDArray[Any], grid: Mapping[str, str], notes: Mapping[str, str]) -> bytes:
    fields = {"type": values.dtype.name, **grid, "endian": "little", "encoding": "gzip"}
    lines = ["NRRD0004", *(f"{name}: {value}" for name, value in fields.items())]
    lines += [f"{key}:={value}".replace("\\", r"\\") for key, value in notes.items()]
    content = values.astype(values.dtype.newbyteorder("<"), copy=False).tobytes(order="F")
    return "\n".join([*lines, "", ""]).encode() + gzip.compress(content, compresslevel=1, mtime=0)


def parse_header(path: Path) -> tuple[dict[str, str], dict[str, str], int]:
    """Return the fields (named in lower case without spaces), the key/value pairs, and the header's length in bytes."""
    head = bytearray()
    with regular(path).open("rb") as file:
        while (text := file.readline(MAX_TEXT_HEADER_BYTES - len(head))).strip(b"\r\n"):
            head += text
    length = len(head) + len(text)
    fields, notes = {}, {}
    for line in head.splitlines():
        if match := _LINE.match(line.decode(errors="replace")):
            if match[2] == ":=":
                notes[match[1]] = re.sub(r"\\([n\\])", lambda escape: escape[1].replace("n", "\n"), match[3])
            else:
                fields[match[1].lower().replace(" ", "")] = match[3].strip()
    # Only a detached header may end without an empty line.
    if not head.startswith(b"NRRD") or not (text or ("datafile" in fields and length < MAX_TEXT_HEADER_BYTES)):
        raise DataError(f"{path}: not a NRRD file, or truncated within its header. Export or copy it again.")
    return fields, notes, length
