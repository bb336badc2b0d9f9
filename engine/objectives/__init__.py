"""Defines the training objectives, one per file."""
