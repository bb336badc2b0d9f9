"""`maxdeck bringup`: from a model that transformers runs to a family's file that matches it."""
