"""Turns rows into conversations, and conversations into tokens with a loss mask."""
