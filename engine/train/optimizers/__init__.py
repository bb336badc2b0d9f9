"""Defines the optimizers, one to a file."""
