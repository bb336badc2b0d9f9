"""Finds data files, and reads each file format as numbered documents."""
