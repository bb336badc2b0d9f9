"""Writes a model in each export format."""
