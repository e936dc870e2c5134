"""The part of a recipe that holds the constants of the planning rules."""

from graftseg.config.base import Frozen


class PlanningSettings(Frozen):
    """What the rules aim for when they derive a plan from the data and the budget."""
