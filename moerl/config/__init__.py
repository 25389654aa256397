"""Recipes: the typed schema, YAML loading and overrides."""
