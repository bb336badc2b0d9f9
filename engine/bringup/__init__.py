"""Implements `maxdeck bringup`, which writes a model family's file that matches a model in transformers."""
