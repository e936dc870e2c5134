"""Read and write MetaImage volumes, whose header is attached (.mha) or detached (.mhd)."""

import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graftseg.runtime.errors import DataError
from graftseg.runtime.files import regular
from graftseg.scans import itk
from graftseg.scans.limits import MAX_TEXT_HEADER_BYTES
from graftseg.scans.payload import Payload, detached_file
from graftseg.scans.scan import Scan

IO = "MetaImageIO"
POSITION_FIELDS = ("TransformMatrix", "Rotation", "Orientation", "Offset", "Position", "Origin")
GRID_FIELDS = (
    *("NDims", *POSITION_FIELDS, "CenterOfRotation", "AnatomicalOrientation", "DistanceUnits"),
    *("ElementSpacing", "DimSize", "ElementSize", "ElementNumberOfChannels"),
)
ELEMENT_TYPES = {1: "MET_UCHAR", 2: "MET_USHORT", 4: "MET_UINT", 8: "MET_ULONG_LONG"}
_LAST_FIELD = "ElementDataFile"
_TRUE = ("T", "t", "1")


def read_header(path: Path) -> itk.TextHeader:
    with regular(path).open("rb") as file:
        head = file.read(MAX_TEXT_HEADER_BYTES)
    end = re.search(rb"(?m)^[ \t]*%b[ \t]*[=:].*\n?" % _LAST_FIELD.encode(), head)
    if end is None or head.count(_LAST_FIELD.encode()) > 1:
        raise DataError(f"{path}: not a MetaImage file, or its header is damaged. Export or copy it again.")
    lines = re.findall(r"(?m)^[ \t]*(\w+)[ \t]*[=:](.*)", head[: end.end()].decode(errors="replace"))
    fields = {name: value.strip() for name, value in lines}
    if fields.get("NDims") not in ("2", "3", "4", "5"):  # ITK aborts the process on a very large number.
        raise DataError(f"{path}: its NDims is {fields.get('NDims')}, where a scan has 2 to 5 axes. Export it again.")
    name, skipped = fields[_LAST_FIELD], fields.get("HeaderSize", "")
    data, offset = (path, end.end()) if name in ("LOCAL", "Local", "local") else (detached_file(path, name), 0)
    if skipped.isdecimal() and int(skipped):
        offset = int(skipped)
    return itk.TextHeader(
        path,
        IO,
        Payload(data, offset, fields.get("CompressedData", "").startswith(_TRUE)),
        is_text=not fields.get("BinaryData", "True").startswith(_TRUE),
        unit=fields.get("DistanceUnits", ""),
        has_position=any(name in fields for name in POSITION_FIELDS),
        grid_fields={name: fields[name] for name in GRID_FIELDS if name in fields},
    )


def encode(labels: NDArray[Any], like: Scan, path: Path) -> bytes:
    """Encode a label map with the grid fields of the scan's header. Free text is dropped, as it can name a patient."""
    values, affine = like.to_volume(labels)
    *steps, origin = itk.lps_vectors(affine)
    spacing = np.linalg.norm(steps, axis=1, keepdims=True)
    grid = itk.own_grid_fields(like, IO, values.shape[3]) or {
        "NDims": "3",
        "TransformMatrix": _numbers(steps / spacing),
        "Offset": _numbers(origin),
        "ElementSpacing": _numbers(spacing),
        "DimSize": _numbers(values.shape[:3]),
        "ElementNumberOfChannels": str(values.shape[3]),
    }
    if grid.get("ElementNumberOfChannels", "1") != "1":
        values = np.moveaxis(values, 3, 0)
    content = zlib.compress(values.astype(values.dtype.newbyteorder("<"), copy=False).tobytes(order="F"), level=1)
    fields = {
        "ObjectType": "Image",
        **grid,
        "BinaryData": True,
        "BinaryDataByteOrderMSB": False,
        "CompressedData": True,
        "CompressedDataSize": len(content),
        "ElementType": ELEMENT_TYPES[values.itemsize],
        _LAST_FIELD: "LOCAL",
    }
    return "".join(f"{name} = {value}\n" for name, value in fields.items()).encode() + content


def _numbers(values: Any) -> str:
    return " ".join(map(repr, np.ravel(values).tolist()))
