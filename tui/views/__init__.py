"""Defines the deck's views. Each lists one kind of thing, and says what can be done with it."""
