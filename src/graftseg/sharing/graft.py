"""The `.graft` file: an uncompressed zip of `graft.json` and safetensors. Nothing in it is run as code.

Every later release has to open what an earlier one wrote, so the rules in `store/records.py` hold here too.
"""

import hashlib
import io
import json
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from numpy.typing import NDArray
from pydantic import Field, ValidationError
from safetensors.numpy import load

from graftseg.config.base import Frozen
from graftseg.runtime.errors import GraftsegError
from graftseg.sharing.card import card
from graftseg.store import records
from graftseg.store.folder import Snapshot
from graftseg.store.migration import NewerFormatError, checked_format, migrate_record
from graftseg.store.records import Expert, File

FORMAT = 1
INDEX = "graft.json"
MAX_FILE_BYTES = 2**32
MAX_INDEX_BYTES = 2**24
MAX_EXPERT_BYTES = 2**29
_MAX_EXPERTS = 256


class Index(Frozen):
    """The content of `graft.json`."""

    format: Literal[1] = 1
    card: dict[str, Any]
    """The card is only for people to read. `import` makes a new one from the records."""
    fingerprints: dict[str, str]
    """The `tensor_checksum` of each backbone, by its path."""
    experts: Annotated[tuple[Expert, ...], Field(min_length=1, max_length=_MAX_EXPERTS)]
    """The records, oldest first. The last is the expert that was exported."""


@dataclass(frozen=True)
class Graft:
    """A `.graft` file that has been read. Its `contents` have passed their checksums."""

    path: Path
    index: Index
    contents: Mapping[File, bytes]


def damaged(path: Path, cause: str) -> GraftsegError:
    return GraftsegError(f"{path}: damaged, or not from `graftseg export` ({cause}). Ask for it to be exported again.")


def tensor_checksum(tensors: Mapping[str, NDArray[Any]]) -> str:
    """Return a checksum of the tensors themselves, which a new release of safetensors cannot change."""
    digest = hashlib.sha256()
    for name, values in sorted(tensors.items()):
        digest.update(f"{name} {values.dtype.name} {' '.join(map(str, values.shape))}\n".encode())
        digest.update(values.tobytes())
    return digest.hexdigest()


def _included_files(experts: Sequence[Expert]) -> list[File]:
    """List the files in the archive. A backbone is among them only if it cannot be fetched from the hub."""
    own = (file for expert in experts for file in expert.own_files)
    backbones = (each.weights for expert in experts for each in expert.backbones if not each.source.revision)
    return list(dict.fromkeys((*own, *backbones)))


def pack(experts: Sequence[Expert], model: Snapshot) -> bytes:
    """Return the `.graft` file of these experts, the last of which is the one that is exported."""
    backbones = dict.fromkeys(each.weights for expert in experts for each in expert.backbones)
    index = Index(
        card=card(*experts),
        fingerprints={file.path: tensor_checksum(load(model.read(file))) for file in backbones},
        experts=tuple(expert.replace(format=records.FORMAT) for expert in experts),
    )
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        # A bare ZipInfo has a fixed date, so that one expert always gives the same bytes.
        archive.writestr(zipfile.ZipInfo(INDEX), index.model_dump_json(indent=1))
        for file in _included_files(experts):
            archive.writestr(zipfile.ZipInfo(file.path), model.read(file))
    return packed.getvalue()


def unpack(path: Path) -> Graft:
    """Read a `.graft` file. Every size is checked before anything is read."""
    try:
        if not path.is_file():
            raise GraftsegError(f"{path}: no such file. Give one that `graftseg export` wrote.")
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise damaged(path, f"it has {size:,} bytes, over the limit of {MAX_FILE_BYTES:,}")
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            if any(m.compress_type != zipfile.ZIP_STORED for m in members) or sum(m.file_size for m in members) > size:
                raise damaged(path, "it would unpack to more than its own size")
            sizes = {member.filename: member.file_size for member in members}
            if not 0 < sizes.pop(INDEX, 0) <= MAX_INDEX_BYTES:
                raise damaged(path, f"it has no {INDEX} of up to {MAX_INDEX_BYTES:,} bytes")
            index = _parse(archive.read(INDEX), path)
            if any(sum(file.size for file in expert.own_files) > MAX_EXPERT_BYTES for expert in index.experts):
                raise damaged(path, f"an expert in it is over the limit of {MAX_EXPERT_BYTES:,} bytes")
            files = _included_files(index.experts)
            if odd := sizes.items() ^ {(file.path, file.size) for file in files}:
                raise damaged(path, f"{min(odd)[0]!r} is missing, unexpected or of the wrong size")
            contents = {file: archive.read(file.path) for file in files}
    except (zipfile.BadZipFile, EOFError, RuntimeError, ValueError) as error:
        raise damaged(path, str(error) or "it is cut short") from error
    except OSError as error:
        raise GraftsegError(f"{path}: cannot be read ({error.strerror}). Copy it again.") from error
    for file, content in contents.items():
        if hashlib.sha256(content).hexdigest() != file.sha256:
            raise damaged(path, f"{file.path} fails its checksum")
    return Graft(path, index, contents)


def exported_weights(path: Path) -> str | None:
    """Return the checksum of the exported expert's weights, or None if the file is not a complete export."""
    try:
        return unpack(path).index.experts[-1].weights.sha256
    except GraftsegError:
        return None


def _parse(content: bytes, path: Path) -> Index:
    try:
        fields = checked_format(json.loads(content), FORMAT)
        return Index.model_validate(fields | {"experts": [*map(migrate_record, fields["experts"])]})
    except NewerFormatError as error:
        raise GraftsegError(f"{path}: {error}") from error
    except ValidationError as error:
        fault = error.errors()[0]
        raise damaged(path, f"{'.'.join(map(str, fault['loc']))!r}: {fault['msg']}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(path, f"{INDEX} cannot be understood") from error
