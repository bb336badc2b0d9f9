"""Holds the Textual widgets, including the dashboard's tabs."""
