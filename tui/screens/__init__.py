"""Holds the full-screen Textual screens, and their dialogs."""
