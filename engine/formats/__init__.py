"""Identifies what a MODEL argument names, and reads its metadata without JAX."""
