"""`--set KEY=VALUE`: a user's changes to the keys of a recipe or a plan."""

import difflib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self, get_args

from pydantic import ValidationError, create_model
from pydantic.fields import FieldInfo

from graftseg.config.base import Frozen, describe_faults
from graftseg.config.plan import Plan
from graftseg.config.recipe import Recipe
from graftseg.runtime.errors import GraftsegError

_NOT_SETTABLE: tuple[str, ...] = ("name", "adaptation", "self_training", "minutes", "steps", "preprocessing.slab")
_NOT_SETTABLE += ("reading.unlabelled_frames", "reading.unlabelled_step_px")  # `adapt` reads `adaptation.reading`
_FOR_PREDICTION = (
    "inference.",
    "postprocessing.",
    "preprocessing.pixel_mm",
    "preprocessing.side_px",
    "augmentation.mirror",
)


@dataclass(frozen=True)
class Overrides:
    """Validated `values`, by their full dotted keys."""

    values: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def for_training(cls, settings: Mapping[str, object], has_labelled: bool, has_unlabelled: bool) -> Self:
        """Accept any key of the recipe or the plan, except in the tables for a kind of cases that the run lacks."""
        known = fields_of(Recipe) | fields_of(Plan)
        excluded = ("reading.",) * (not has_labelled) + ("adaptation", "self_training") * (not has_unlabelled)
        return cls._parse(settings, {key: each for key, each in known.items() if not key.startswith(excluded)})

    @classmethod
    def for_prediction(cls, settings: Mapping[str, object]) -> Self:
        """Accept the keys of a plan that do not depend on the trained weights."""
        known = {key: each for key, each in fields_of(Plan).items() if key.startswith(_FOR_PREDICTION)}
        values = cls._parse(settings, known).values
        return cls({"inference.flips": ((),), **values} if values.get("augmentation.mirror") is False else values)

    @classmethod
    def _parse(cls, settings: Mapping[str, object], known: Mapping[str, FieldInfo]) -> Self:
        given = {_full_key(key, known): value for key, value in settings.items()}
        if len(given) < len(settings):
            raise GraftsegError(f"--set: two of {', '.join(settings)} are the same key. Give it once.")
        return cls({key: _validated(key, given[key], known[key]) for key in sorted(given)})

    def get[Value](self, key: str, derived: Value) -> Value:
        """Return the user's value for a key if there is one, and else the one that a rule `derived`."""
        value: Value = self.values.get(key, derived)
        return value

    def apply_to_table[Table: Frozen](self, name: str, table: Table) -> Table:
        """Override one table of a plan early, for the rules that depend on it."""
        own = {key.removeprefix(f"{name}."): value for key, value in self.values.items() if key.startswith(f"{name}.")}
        return Overrides(own).apply(table)

    def apply[Record: Frozen](self, record: Record, skipping: tuple[str, ...] = ()) -> Record:
        """Return a recipe or a plan with its keys overridden, except for those that start with any of `skipping`."""
        changes: dict[str, Any] = {}
        for key, value in self.values.items():
            if key.partition(".")[0] in type(record).model_fields and not key.startswith(skipping):
                *names, last = key.split(".")
                table = changes
                for name in names:
                    table[name] = table = dict(table.get(name) or {})
                table[last] = dict(value) if isinstance(value, Frozen) else value
        try:
            changed = record.model_validate(overlay(record.model_dump(by_alias=False), changes)) if changes else record
        except ValidationError as error:
            raise GraftsegError(f"--set: {describe_faults(error)}.") from error
        if changes and isinstance(changed, Plan):
            farthest_mm = max(map(abs, changed.preprocessing.context_mm))
            if not changed.is_within_limits or ("preprocessing.pixel_mm" in self.values and farthest_mm > 1000):
                raise GraftsegError(
                    "No plan can be made with this --set: the limits are 1,024 planes, and 1,000 mm between slices."
                )
        return changed


def fields_of(schema: type[Frozen], prefix: str = "") -> dict[str, FieldInfo]:
    """List the keys that can be set. A table that may be null is a key too, so that it can be switched off."""
    found = {}
    for name, each in schema.model_fields.items():
        kinds = get_args(each.annotation) if type(None) in get_args(each.annotation) else [each.annotation]
        table = next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Frozen)), None)
        if table is not each.annotation and prefix + name not in _NOT_SETTABLE:
            found[prefix + name] = each
        if table:
            found |= fields_of(table, f"{prefix}{name}.")
    return found


def flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted keys and the values of nested tables, without the keys that cannot be set."""
    for name, value in table.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{name}.")
        elif prefix + name not in _NOT_SETTABLE:
            yield prefix + name, value


def _full_key(given: str, known: Mapping[str, FieldInfo]) -> str:
    """Find a key by its ending, such as `mirror`, or by its name in `info --json`. The least nested match is taken."""
    ending = "." + re.sub(r"^((plan|recipe|view)\.)+", "", given.strip())
    stored = {key: f".{key.rpartition('.')[0]}.{each.alias}" for key, each in known.items()}
    matches = [key for key in known if f".{key}".endswith(ending) or stored[key].endswith(ending)]
    matches = [key for key in matches if key.count(".") == min(other.count(".") for other in matches)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise GraftsegError(f"--set {given}: several keys have this name. Give one of: {', '.join(matches)}.")

    def resemblance(key: str) -> float:
        return max(difflib.SequenceMatcher(None, ending[1:], name).ratio() for name in (key, key.rpartition(".")[2]))

    nearest = sorted(known, key=resemblance, reverse=True)[:3]
    raise GraftsegError(f"--set {given}: this command has no such key. The nearest are: {', '.join(nearest)}.")


def _validated(key: str, value: object, known: FieldInfo) -> object:
    """Validate one value. Text, as the command line gives it, may also stand for null or for a JSON value."""
    if isinstance(value, str) and value.lower() in ("none", "null") and type(None) in get_args(known.annotation):
        value = None
    if isinstance(value, str) and value.startswith(("[", "{", '"')):
        with suppress(ValueError):
            value = json.loads(value)
    schema = create_model("Setting", __base__=Frozen, value=(known.rebuild_annotation(), ...))
    try:
        return dict(schema.model_validate({"value": value}))["value"]
    except ValidationError as error:
        raise GraftsegError(f"--set {key}={value}: {describe_faults(error).removeprefix('value: ')}.") from error


def overlay(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    # A table that names another model replaces the old one whole, or it would inherit a wrong revision.
    """Merge nested tables, with `changes` taking precedence."""
    if "name" in changes and "name" in base:
        return changes
    return base | {
        key: overlay(base[key], value) if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in changes.items()
    }
