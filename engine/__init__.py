"""Holds everything between a config and a trained model. docs/design.md has the map."""
