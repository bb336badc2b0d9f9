"""Paths, atomic writes, locks and hub downloads."""
