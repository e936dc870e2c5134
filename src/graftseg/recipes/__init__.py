"""Recipes: the TOML files that name backbone, decoder, objective and schedule."""

from graftseg.recipes.loading import load_recipe
from graftseg.recipes.schema import (
    Adapting,
    Architecture,
    Cycling,
    Decoder,
    Frozen,
    Matching,
    Objective,
    Prototyping,
    Recipe,
    Schedule,
    Source,
)

__all__ = [
    "Adapting",
    "Architecture",
    "Cycling",
    "Decoder",
    "Frozen",
    "Matching",
    "Objective",
    "Prototyping",
    "Recipe",
    "Schedule",
    "Source",
    "load_recipe",
]
