"""Holds the wizards: commands that ask questions."""
