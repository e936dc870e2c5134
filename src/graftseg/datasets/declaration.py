"""Read what a dataset.json declares, in nnU-Net's form or the Decathlon's."""

import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graftseg.datasets.case_list import default_name, listed_path
from graftseg.datasets.cases import Case
from graftseg.datasets.structures import MAX_LABEL_VALUE, Structure
from graftseg.labels.names import name_key
from graftseg.runtime.errors import DataError
from graftseg.runtime.files import regular
from graftseg.scans import stem


@dataclass(frozen=True)
class Declaration:
    """The contents of a dataset.json. `cases` is empty unless it lists them. `ignore` marks unlabelled voxels."""

    layout: str | None = None
    channel_names: tuple[str, ...] = ()
    structures: tuple[Structure, ...] = ()
    ignore: int | None = None
    cases: tuple[Case, ...] = ()


def read_json(path: Path) -> Any:
    try:
        return json.loads(regular(path).read_bytes())
    except OSError as error:
        raise DataError(f"{path}: cannot be read ({error.strerror}).") from error
    except UnicodeError as error:
        raise DataError(f"{path}: it is not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path}: not valid JSON ({error}). Correct it.") from error


def read_declaration(path: Path) -> Declaration:
    content = read_json(path)
    if not isinstance(content, dict):
        raise DataError(f'{path}: expected an object, as in {{"labels": {{"background": 0, "liver": 1}}}}.')
    members = _members(content.get("labels", {}), path)
    ignore = next((members.pop(name) for name in list(members) if name_key(name) == "ignore"), None)
    if ignore is not None and len(ignore) != 1:
        raise DataError(f"{path}: the ignore label must be one value.")
    return Declaration(
        "nnU-Net" if "channel_names" in content else "Decathlon" if "modality" in content else None,
        _channel_names(content.get("channel_names", content.get("modality", {})), path),
        _structures(members, content.get("regions_class_order")),
        min(ignore) if ignore else None,
        _listed_cases(content, path),
    )


def _members(labels: Any, path: Path) -> dict[str, frozenset[int]]:
    """Return each structure's values. nnU-Net maps names to values or lists, and the Decathlon maps values to names."""
    if not isinstance(labels, dict):
        raise DataError(f'{path}: "labels" must map names to values, as in {{"background": 0, "liver": 1}}.')
    members: dict[str, frozenset[int]] = {}
    problems = []
    for key, entry in labels.items():
        is_decathlon = isinstance(entry, str) and _label_value(key) is not None
        name, given = (entry.strip(), key) if is_decathlon else (key.strip(), entry)
        values = [_label_value(value) for value in (given if isinstance(given, list) else [given])]
        foreground = frozenset(value for value in values if value)
        if None in values or not values or not name_key(name):
            problems.append(
                f"{path}: label {name!r} is {json.dumps(given)}. "
                f"Give each label a name, and whole numbers from 0 to {MAX_LABEL_VALUE}."
            )
        elif foreground and name_key(name) == "background":
            problems.append(f"{path}: background is {given}, but must be 0. Renumber the masks.")
        elif foreground in members.values():
            problems.append(f"{path}: {name!r} has the same value as another label. Give each its own.")
        elif foreground:
            # The Decathlon's form can give one name to several values.
            members[name] = members.get(name, frozenset()) | foreground
    if problems:
        raise DataError(problems)
    return members


def _label_value(given: Any) -> int | None:
    try:
        value = float(given)
    except TypeError, ValueError, OverflowError:
        return None
    return int(value) if value.is_integer() and 0 <= value <= MAX_LABEL_VALUE else None


def _structures(members: dict[str, frozenset[int]], class_order: Any) -> tuple[Structure, ...]:
    """Give each structure a value. A plain label keeps its own, and a region takes `regions_class_order`'s if free."""
    taken = {min(values) for values in members.values() if len(values) == 1}
    wishes = [_label_value(value) for value in class_order] if isinstance(class_order, list) else []
    structures = []
    for index, (name, values) in enumerate(members.items()):
        value = min(values)
        if len(values) > 1:
            choices = itertools.chain(wishes[index : index + 1], sorted(values), itertools.count(1))
            value = next(choice for choice in choices if choice and choice not in taken)
            taken.add(value)
        structures.append(Structure(name, value, values))
    return tuple(sorted(structures, key=lambda structure: structure.value))


def _channel_names(names: Any, path: Path) -> tuple[str, ...]:
    if isinstance(names, str | list):
        return (names,) if isinstance(names, str) else tuple(map(str, names))
    if not isinstance(names, dict) or not all(key.strip().isdecimal() for key in names):
        raise DataError(f'{path}: channels must be numbered, as in "channel_names": {{"0": "CT"}}.')
    return tuple(str(names[key]).strip() for key in sorted(names, key=float))


def _listed_cases(content: dict[str, Any], path: Path) -> tuple[Case, ...]:
    """Return the cases under the Decathlon's "training", MONAI's "validation" or nnU-Net's "dataset" key."""
    table = content.get("dataset")
    entries = list(table.items()) if isinstance(table, dict) else []
    for part in ("training", "validation"):
        if isinstance(content.get(part), list):
            entries += [("", entry) for entry in content[part]]
    cases = []
    for name, entry in entries:
        files = entry.get("images", entry.get("image")) if isinstance(entry, dict) else None
        files = [*(files if isinstance(files, list) else [files]), entry.get("label")] if files else [None]
        if not all(isinstance(file, str) for file in files):
            raise DataError(f"{path}: the case {json.dumps(entry)} needs the paths of an image and a label.")
        *images, label = (listed_path(str(file), path.parent) for file in files)
        channels = _numbered_channels(images[0]) if len(images) == 1 else tuple(images)
        cases.append(Case(name or default_name(channels, (label,)), channels, (label,)))
    return tuple(cases)


def _numbered_channels(image: Path) -> tuple[Path, ...]:
    """Return an image's channel files. nnU-Net v1 lists `X.nii.gz` where the files are `X_0000.nii.gz` and so on."""
    name = stem(image)
    numbered = (image.parent / f"{name}_{n:04d}{image.name[len(name) :]}" for n in itertools.count())
    return (image,) if image.exists() else tuple(itertools.takewhile(Path.exists, numbered)) or (image,)
