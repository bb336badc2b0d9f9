"""Resolves a config, builds its training job and runs it."""
