"""Recipes, plans, budgets and a user's overrides, as validated schemas."""
