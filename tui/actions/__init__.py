"""Defines what the deck's keys do to runs and models. Each action runs a maxdeck command as a task."""
