"""Finding a recipe by name or path, and laying it over the one that it is based on."""

import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from graftseg.config.recipe import Recipe, Source
from graftseg.runtime.errors import GraftsegError
from graftseg.runtime.files import regular

_BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("recipes/*.toml"))}


def load_recipe(recipe: str | Path) -> Recipe:
    """A built-in recipe, or a user's file, which need only say what differs from its `base`."""
    path = _BUILT_IN.get(str(recipe), Path(recipe))
    try:
        loaded = Recipe.model_validate(_read(path) | {"name": path.stem})
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
        raise GraftsegError(f"{path}: {'; '.join(faults)}. See docs/recipes.md.") from error
    return loaded.with_sources(lambda source: _beside(source, path))


def _read(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(regular(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise GraftsegError(
            f"{path}: not a readable recipe ({error}). Give a TOML file, or one of: {', '.join(_BUILT_IN)}."
        ) from error
    if path == _BUILT_IN["default"]:
        return table
    base = str(table.pop("base", "default"))
    if base not in _BUILT_IN:
        raise GraftsegError(f"{path}: base is '{base}'. Choose from: {', '.join(_BUILT_IN)}.")
    return _overlay(_read(_BUILT_IN[base]), table)


def _overlay(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    # A table that names another model replaces the old one whole, or it would inherit a wrong revision.
    if "name" in changes and "name" in base:
        return changes
    return base | {
        key: _overlay(base[key], value) if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in changes.items()
    }


def _beside(source: Source, recipe: Path) -> Source:
    """A folder is found from the recipe's own place."""
    if source.revision:
        return source
    folder = recipe.parent / Path(source.name).expanduser()
    if not folder.is_dir():
        raise GraftsegError(
            f"{recipe}: '{source.name}' is not a folder. For a model on the hub, add its 40-digit revision."
        )
    return source.model_copy(update={"name": str(folder)})
