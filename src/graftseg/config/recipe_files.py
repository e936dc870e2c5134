"""Finding a recipe by name or path, and merging it with the one that it is based on."""

import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from graftseg.config.base import describe_faults
from graftseg.config.overrides import Overrides, overlay
from graftseg.config.recipe import Recipe
from graftseg.config.sources import ModelSource
from graftseg.runtime.errors import GraftsegError
from graftseg.runtime.files import regular

_BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("recipes/*.toml"))}


def load_recipe(recipe: str | Path) -> Recipe:
    """Load a built-in recipe, or a user's file, which need only say what differs from its `base`."""
    path = _BUILT_IN.get(str(recipe), Path(recipe))
    try:
        loaded = Recipe.model_validate(_read(path) | {"name": path.stem})
    except ValidationError as error:
        raise GraftsegError(f"{path}: {describe_faults(error)}. See docs/recipes.md.") from error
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
    return overlay(_read(_BUILT_IN[base]), table)


def _beside(source: ModelSource, recipe: Path) -> ModelSource:
    """Resolve a backbone's folder relative to the recipe's own folder."""
    if source.revision:
        return source
    folder = recipe.parent / Path(source.name).expanduser()
    if not folder.is_dir():
        raise GraftsegError(
            f"{recipe}: '{source.name}' is not a folder. For a model on the hub, add its 40-digit revision."
        )
    return source.replace(name=str(folder))


def without_paths(recipe: Recipe) -> Recipe:
    """Return the recipe as it is stored. A model reveals nothing of the folders on the machine that made it."""
    return recipe.with_sources(without_path)


def without_path(source: ModelSource) -> ModelSource:
    return source if source.revision else source.replace(name=Path(source.name).resolve().name)


def recipe_for(given: Path | None, start: Recipe | None, start_name: str, overrides: Overrides) -> Recipe:
    """Load a run's recipe. One that goes on from stored weights keeps the parts of `start` that shape them."""
    recipe = load_recipe(given or "default")
    if start and given is None:
        # The paper's rates suit its own way of adapting, and no other.
        renewed = ("name", "schedule", "adaptation") if start.has_cycle else ("adaptation",)
        router = start.router.replace(method=recipe.router.method) if start.router.method == "spread" else start.router
        recipe = start.replace(router=router, **{part: getattr(recipe, part) for part in renewed})
    recipe = overrides.apply(recipe)
    for part in ("backbone", "updates", "decoder", "gate") if start else ():
        if getattr(without_paths(recipe), part) != getattr(start, part):
            raise GraftsegError(
                f"The new expert starts from the weights of '{start_name}', so the recipe cannot change [{part}]."
            )
    return recipe
