"""Defines the model families, one per file. `registry` finds the family for a config."""
