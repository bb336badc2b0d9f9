"""Provides a reader and a writer for each stored format. All of them work on slices of a tensor."""
