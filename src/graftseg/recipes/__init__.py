"""Recipes: the TOML files that name backbone, decoder, objective and schedule."""

from graftseg.recipes.loading import load_recipe
from graftseg.recipes.schema import (
    Architecture,
    Decoder,
    Frozen,
    Matching,
    Objective,
    Recipe,
    Schedule,
    Source,
)

__all__ = [
    "Architecture",
    "Decoder",
    "Frozen",
    "Matching",
    "Objective",
    "Recipe",
    "Schedule",
    "Source",
    "load_recipe",
]
